"""Reads PDF, DOCX and HTML in a process of its own, which a file cannot keep or crash us with."""

import multiprocessing
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from dd_harness.sources.blocks import MAX_CHARACTERS, Block, Unreadable, too_long
from dd_harness.sources.decoding import SavedFile

MAX_BYTES = 2**28
MAX_HTML_BYTES = 2**25
MAX_MEMORY = 2**32
DEADLINE_S = 300


class Documents:
    """The process starts with the first document, and serves all those of one import."""

    def __init__(self) -> None:
        self._worker: tuple[BaseProcess, Connection] | None = None

    def read(self, file: SavedFile, kind: str) -> list[Block]:
        if file.path.stat().st_size > MAX_BYTES:
            raise file.error(None, f"is over the limit of {MAX_BYTES} bytes", "split it")
        given = file.whole_text(MAX_HTML_BYTES) if kind == "html" else file.path.absolute()
        pipe = self._pipe()
        try:
            pipe.send((kind, given))
            if not pipe.poll(DEADLINE_S):
                raise file.error(None, f"took over the limit of {DEADLINE_S} s to read", "split it")
            reply: tuple[list[Block], list[str]] | Unreadable = pipe.recv()
        except (EOFError, ConnectionError):
            cause = f"its reader crashed, or needed over {MAX_MEMORY} bytes of memory"
            raise file.error(None, cause, "save it again, or split it") from None
        if isinstance(reply, Unreadable):
            raise file.error(None, *reply.args)
        file.notes += (f"{file.name}: {note}" for note in reply[1])
        return reply[0]

    def close(self) -> None:
        if self._worker:
            process, pipe = self._worker
            process.kill()
            process.join()
            pipe.close()

    def _pipe(self) -> Connection:
        if self._worker is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            with theirs:
                process.start()
            self._worker = process, ours
        return self._worker[1]


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the importer ends this process
    sys.setrecursionlimit(5000)  # tags that are never closed nest deeply
    with suppress(ValueError):  # a lower limit is in force, or macOS has none
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    with suppress(EOFError, ConnectionError):
        while True:
            kind, given = pipe.recv()
            notes: list[str] = []
            try:
                pipe.send((_blocks(kind, given, notes), notes))
            except Unreadable as refusal:
                pipe.send(refusal)
            except Exception as error:  # the libraries have no one error for a damaged file
                reason = str(error)[:100] or type(error).__name__
                cause = f"is not a readable {kind.upper()} file ({reason})"
                pipe.send(Unreadable(cause, "fetch it or save it again"))


def _blocks(kind: str, given: Path | str, notes: list[str]) -> list[Block]:
    if isinstance(given, str):
        from dd_harness.sources.html import html_blocks

        blocks = html_blocks(given, notes)
    elif kind == "pdf":
        from dd_harness.sources.pdf import pdf_blocks

        blocks = pdf_blocks(given, notes)
    else:
        from dd_harness.sources.word import word_blocks

        blocks = word_blocks(given, notes)
    if not blocks:
        raise Unreadable("has no text", "if it shows only pictures, run OCR on it first")
    if sum(len(block.text) for block in blocks) > MAX_CHARACTERS:
        raise too_long()
    return blocks
