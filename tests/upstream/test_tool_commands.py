"""A tool server on stdio that writes whatever it is told to, as real programs sometimes do."""

import asyncio
import subprocess
import sys

import pytest
from support.processes import eventually

from dd_harness.upstream import stdio
from dd_harness.upstream.tools_file import ServerEntry
from upstream.test_tool_servers import connected, failure_of, is_running, until, use

PROGRAM = r"""
import json, os, signal, subprocess, sys, time
for call in map(json.loads, sys.stdin.buffer):
    reply, said = {"jsonrpc": "2.0", "id": call.get("id")}, {}
    if call["method"] == "initialize":
        about = {"serverInfo": {"name": "s", "version": "1"}, "protocolVersion": "2025-11-25"}
        reply["result"] = about | {"capabilities": {"tools": {}}}
    elif call["method"] == "tools/list":
        reply["result"] = {"tools": [{"name": "say", "inputSchema": {"type": "object"}}]}
    elif call["method"] == "tools/call":
        said = call["params"]["arguments"]
        reply["result"] = {"content": [], "structuredContent": said | {"pid": os.getpid()}}
    else:
        reply["error"] = {"code": -32601, "message": "no"}
    if said.get("child"):
        deaf = ["sh", "-c", "trap '' TERM; echo; exec sleep 60"]
        child = subprocess.Popen(deaf, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        child.stdout.readline()
        reply["result"]["structuredContent"]["pid"] = child.pid
    if said.get("deaf"):
        os.close(0)
        open(said["deaf"], "w").close()
        time.sleep(60)
    while said.get("endless"):
        os.write(1, b"x" * 2**16)
    line = said.get("line", "REPLY\n").replace("ID", str(reply["id"]))
    if "id" in call:
        sys.stdout.buffer.write(line.replace("REPLY", json.dumps(reply)).encode("latin-1"))
        sys.stdout.buffer.flush()
    if said.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if said.get("stubborn") or said.get("child"):
        time.sleep(60)
"""
COMMAND = [sys.executable, "-c", PROGRAM]
TEXT = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"%s"}]}}\n'
ERROR = '{"jsonrpc":"2.0","id":ID,"error":{"code":1,"message":"%s"}}\n'


async def pid_of(servers, **arguments):
    return (await use(servers, "say", **arguments))["structuredContent"]["pid"]


async def test_a_large_table_and_a_long_text_go_there_and_back(tmp_path):
    given = {"rows": [{"id": n, "é": [n / 8, None, '"\\']} for n in range(10_000)]}
    given["text"] = "é\n" * 100_000
    async with connected(tmp_path, command=COMMAND) as servers:
        back = (await use(servers, "say", **given))["structuredContent"]
    assert back == given | {"pid": back["pid"]}


async def test_what_is_no_message_is_passed_over_and_a_bad_one_fails_only_its_call(tmp_path):
    async with connected(tmp_path, command=COMMAND, max_reply_bytes=200_000) as servers:
        first = await pid_of(servers)
        for line in ("Listening\n\n[1]\nREPLY\n", "REPLY\r\n", "[" * 50_000 + "\nREPLY\n"):
            assert await pid_of(servers, line=line) == first
        ping = r'{"jsonrpc":"2.0","id":"\ud83d","method":"ping"}'
        assert await pid_of(servers, line=f"{ping}\nREPLY\n") == first
        said = await use(servers, "say", line=TEXT % "caf\xe9")
        assert said["content"][0]["text"] == "caf\ufffd"
        cut = [TEXT % r"cut \ud83d", TEXT % ("a" * 140_000 + r"\ud83d"), ERROR % r"\ud83d"]
        deep = TEXT.replace("]}}", f'],"structuredContent":{{"a":{"[" * 300}{"]" * 300}}}}}}}')
        for line in (*cut, deep):
            failure = await failure_of(use(servers, "say", line=line))
            assert (failure.slug, failure.acted) == ("agent-error", True)
            assert failure.found["error"].encode()
        failure = await failure_of(use(servers, "say", line=TEXT % ("a" * 300_000)))
        assert "max_reply_bytes" in failure.detail
        assert await pid_of(servers) == first


async def test_a_line_without_an_end_is_not_held(tmp_path, monkeypatch):
    monkeypatch.setattr(stdio, "EXIT_S", 0.1)
    async with connected(tmp_path, command=COMMAND, max_reply_bytes=1024) as servers:
        first = await pid_of(servers)
        failure = await failure_of(use(servers, "say", endless=True))
        assert failure.detail == "the reply is over the cap of 1024 bytes (max_reply_bytes)"
        assert await pid_of(servers) != first
    assert not is_running(first)


async def test_others_are_served_between_a_program_s_lines(tmp_path):
    entry = ServerEntry(name="s", command=["printf", r"one\ntwo\n"], cwd=tmp_path)
    async with stdio.running(entry, {}, subprocess.DEVNULL, tuple) as pipes:
        await anext(pipes)
        others = asyncio.create_task(asyncio.Event().wait())
        others.cancel()
        assert isinstance(await anext(pipes), ValueError)
        assert others.done()


async def test_a_message_that_the_sdk_rejects_is_not_logged(tmp_path, caplog):
    wrong = '{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"s3cr3t"}}'
    async with connected(tmp_path, command=COMMAND) as servers:
        await pid_of(servers, line=f"{wrong}\nREPLY\n")
        await pid_of(servers)
    assert "s3cr3t" not in caplog.text


async def test_all_calls_fail_once_a_program_takes_no_input(tmp_path, monkeypatch):
    async def is_deaf():
        return (tmp_path / "deaf").exists()

    monkeypatch.setattr(stdio, "EXIT_S", 0.1)
    async with connected(tmp_path, command=COMMAND) as servers, asyncio.timeout(30):
        first = asyncio.create_task(use(servers, "say", deaf=str(tmp_path / "deaf")))
        await until(is_deaf)
        for call in (use(servers, "say"), first):
            assert (await failure_of(call)).slug == "agent-unavailable"


@pytest.mark.parametrize("how", [{}, {"stubborn": True}, {"child": True}])
async def test_nothing_of_a_program_outlasts_its_connection(tmp_path, monkeypatch, how):
    monkeypatch.setattr(stdio, "EXIT_S", 0.2)
    async with connected(tmp_path, command=COMMAND) as servers:
        pid = await pid_of(servers, **how)
    eventually(lambda: not is_running(pid))
