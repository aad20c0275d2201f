"""Pins, their tables, search, downloads, and edits to `sources.yaml`."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import trustme
import yaml
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from support.doubles import serving

from dd_harness.base.errors import HarnessError
from dd_harness.sources import table
from dd_harness.sources.importing import import_source
from dd_harness.sources.library import Sources, download
from dd_sdk.hashing import content_hash

TEXTS = {
    "fr": "Université de Montréal",
    "pl": "Łódź, Straße, Ærø",
    "zh": "中国研究数据管理平台",
    "zh2": "据说数学很难",
    "ja": "学術データベース",
    "ko": "한국연구데이터",
    "hi": "हिन्दी भाषा",
    "short": "ocean data",
    "long": "data about the ocean and about very many other things besides it",
    "ocean": "data",
}
DATA = "".join(json.dumps({"id": k, "about": [{"t": v}]}) + "\n" for k, v in TEXTS.items()).encode()


def pinned(folder, data=DATA, **keys):
    if "url" not in keys:
        (folder / "records.jsonl").write_bytes(data)
        keys = {"path": "records.jsonl"} | keys
    pin = {"snapshot_refs": ["v1"], "id_field": "id", "sha256": hashlib.sha256(data).hexdigest()}
    (folder / "sources.yaml").write_text(yaml.safe_dump({"sources": [pin | keys]}))
    return Sources.load(folder / "sources.yaml", folder / "cache").get("v1")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return pinned(tmp_path_factory.mktemp("source"))


def ids(source, query, limit=10):
    return [hit.source_id for hit in source.search(query, limit)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("UNIVERSITE", ["fr"]),
        ("montre\u0301al", ["fr"]),
        ("lodz", ["pl"]),
        ("strasse", ["pl"]),
        ("数据", ["zh"]),
        ("难", ["zh2"]),
        ("哪里有研究数据", ["zh"]),
        ("ﾃﾞｰﾀ", ["ja"]),
        ("연구", ["ko"]),
        ("भाषा", ["hi"]),
        ("ocean", ["ocean", "short", "long"]),
        ('about:montreal NEAR("*', ["fr", "long"]),
        ("?!", []),
    ],
)
def test_search_finds(source, query, expected):
    assert ids(source, query) == expected


def test_a_hit_is_the_pinned_record(source):
    (hit,) = source.search("ocean data", 1)
    assert hit == source.get(hit.source_id)
    assert hit.content_hash == content_hash(hit.content)


@given(st.text(st.characters() | st.sampled_from('"*^():-+{}\0\ud800 ')) | st.just("a OR " * 9999))
def test_any_text_is_a_query(source, query):
    assert set(ids(source, query)) <= set(TEXTS)


def test_common_words_add_to_scores_but_do_not_choose_records(source, monkeypatch):
    exact = ids(source, "data things montreal")
    monkeypatch.setattr(table, "COMMON", 2)
    assert ids(source, "data things montreal") == [i for i in exact if i in ("fr", "long")]
    assert ids(source, "data ocean") == ["short", "long"]


def test_searches_run_in_threads_beside_look_ups(source):
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: ids(source, "数据"), range(200))
        assert all(source.get("fr") for _ in range(2000))
        assert list(found) == [["zh"]] * 200


def test_a_search_past_its_deadline_is_stopped(tmp_path, monkeypatch):
    source = pinned(tmp_path, b"".join(b'{"id":%d,"t":"same"}\n' % n for n in range(5000)))
    with monkeypatch.context() as patch, pytest.raises(table.SearchTooSlow):
        patch.setattr(table, "SEARCH_S", 0)
        source.search("same", 5)
    assert len(source.search("same", 5)) == 5


def test_a_hand_written_file_loads_with_a_bom_crlf_and_blank_lines(tmp_path):
    source = pinned(tmp_path, b'\xef\xbb\xbf{"id": 7, "b": 1, "a": 2}\r\n\r\n  \r\n{"id": "x"}')
    assert (source.size, source.get("7").canonical) == (2, b'{"a":2,"b":1,"id":7}')


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: b"not a database" * 100,
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole.replace(b"Universit", b"Vniversit"),
    ],
)
def test_a_damaged_table_is_rebuilt(tmp_path, damage):
    record = pinned(tmp_path).get("fr")
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert pinned(tmp_path).get("fr") == record


def test_a_source_is_stale_only_past_its_age(tmp_path):
    source = pinned(tmp_path, date="2024-05-01", max_age_days=30)
    assert source.staleness(datetime(2024, 5, 31, tzinfo=UTC)) is None
    assert "31 days old" in source.staleness(datetime(2024, 6, 1, tzinfo=UTC))
    with pytest.raises(HarnessError, match=r"sources.yaml:\d+: max_age_days needs the copy's date"):
        pinned(tmp_path, date="01/05/2024", max_age_days=30)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An HTTPS server, the file of its authority, and the paths that it was asked for."""
    folder, authority, asked = tmp_path_factory.mktemp("tls"), trustme.CA(), []
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "s.pem")

    def make_app(url):
        async def answer(request):
            asked.append(name := request.path_params["name"])
            return {
                "a.jsonl": Response(DATA),
                "a.csv": Response("id;n\na;1\n"),
                "moved": RedirectResponse("/a.jsonl"),
                "loop": RedirectResponse("/loop"),
                "plain": RedirectResponse(url.replace("https", "http")),
                "stream": StreamingResponse(iter([b"x" * 100] * 20)),
            }.get(name, Response(status_code=404))

        return Starlette(routes=[Route("/{name}", answer)])

    with serving(make_app, ssl_certfile=str(folder / "s.pem")) as url:
        yield url, str(folder / "ca.pem"), asked


@pytest.fixture
def url(site, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", site[1])
    site[2].clear()
    return site[0]


def test_a_url_is_downloaded_once_and_again_only_if_the_copy_is_damaged(tmp_path, url, site):
    source = pinned(tmp_path, url=f"{url}/moved")
    assert pinned(tmp_path, url=f"{url}/moved").size == len(TEXTS)
    assert pinned(tmp_path, path=f"{url}/moved").size == len(TEXTS)
    assert site[2] == ["moved", "a.jsonl"]
    source.pin.file(tmp_path / "cache").write_text("{}")
    assert pinned(tmp_path, url=f"{url}/a.jsonl").pin.file(tmp_path / "cache").read_bytes() == DATA


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.csv", "not its pin"),
        ("gone", "answered 404"),
        ("loop", "redirects more than 5"),
        ("plain", "away from HTTPS"),
    ],
)
def test_a_failed_download_leaves_nothing_and_shows_no_secret(tmp_path, url, name, message):
    with pytest.raises(HarnessError, match=rf"sources.yaml:\d+: .*{message}") as raised:
        pinned(tmp_path, url=f"{url}/{name}?token=hunter2")
    assert "hunter2" not in str(raised.value)
    assert not list((tmp_path / "cache").iterdir())


def test_an_unknown_authority_is_not_trusted(tmp_path, site):
    with pytest.raises(HarnessError, match="CERTIFICATE_VERIFY_FAILED"):
        pinned(tmp_path, url=f"{site[0]}/a.jsonl")


@pytest.mark.parametrize("name", ["a.jsonl", "stream"])
def test_a_download_stops_at_its_cap(tmp_path, url, name):
    with pytest.raises(HarnessError, match="over the limit of 150 bytes"):
        download(f"{url}/{name}", tmp_path / "copy", cap=150)
    assert not list(tmp_path.iterdir())


def add(folder, ref="new", given=None, **keys):
    if given is None:
        (given := folder / f"{ref}.csv").write_text(f"id,n\na,{ref}\n")
    keys = {"snapshot_refs": [ref], "id_field": "id"} | keys
    return import_source(str(given), keys, folder / "sources.yaml", folder / "cache")


def refs(folder):
    sources = Sources.load(folder / "sources.yaml", folder / "cache")
    return [source.pin.snapshot_refs[0] for source in sources]


def test_an_import_from_a_url_keeps_it_as_the_origin(tmp_path, url):
    assert add(tmp_path, given=f"{url}/a.csv?token=hunter2").pin.origin == f"{url}/a.csv"
    assert "hunter2" not in (tmp_path / "sources.yaml").read_text()


KEYS = ["snapshot_refs: [old]", "path: records.jsonl", "id_field: id"]
KEYS += [f"sha256: {hashlib.sha256(DATA).hexdigest()}"]
BLOCK = "# Données\nsources:  # ours\n\n    - " + "   # why\n      ".join(KEYS)
LAYOUTS = {
    "block": BLOCK + "\n      # scope: staff\n\n# the end\n",
    "no last line end": BLOCK,
    "windows": ("\ufeff" + BLOCK + "\n").replace("\n", "\r\n"),
    "unindented": "---\nsources:\n- " + "\n  ".join(KEYS) + "\n  origin: |\n    Us\n...\n",
    "flow": "sources: [{" + ", ".join(KEYS) + "}]  # ours\n",
    "json": json.dumps({"sources": [yaml.safe_load("\n".join(KEYS))]}, indent=2),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_pin_only_inserts_text(tmp_path, layout, encoding):
    before = LAYOUTS[layout] if encoding == "utf-8" else LAYOUTS[layout].lstrip("\ufeff")
    (tmp_path / "records.jsonl").write_bytes(DATA)
    (path := tmp_path / "sources.yaml").write_bytes(before.encode(encoding))
    path.chmod(0o640)
    add(tmp_path, origin="a: #b")
    assert refs(tmp_path) == ["old", "new"]
    after = path.read_bytes().decode(encoding)
    kept = next((n for n, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), None)
    assert kept is None or after.rstrip().endswith(before[kept:].rstrip())
    assert ("\r\n" in before) == (after.count("\r\n") == after.count("\n"))
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "# mine",
        "---\n# mine\n",
        "{}",
        "sources:",
        "sources: ~ # mine\n",
        "sources: []",
        "sources: [ ]  # mine\n",
        "sources:\n  [] # mine\n",
        '{"sources": []}',
    ],
)
def test_the_first_pin_goes_into_any_empty_file(tmp_path, text):
    if text is not None:
        (tmp_path / "sources.yaml").write_text(text)
    add(tmp_path)
    assert refs(tmp_path) == ["new"]
    assert ("# mine" in (tmp_path / "sources.yaml").read_text()) == ("# mine" in (text or ""))


def test_imports_at_once_all_arrive(tmp_path):
    wanted = [f"v{n}" for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda ref: add(tmp_path, ref), wanted))
    assert sorted(refs(tmp_path)) == wanted


def test_a_version_never_changes_and_no_file_is_overwritten(tmp_path):
    first = add(tmp_path, "a:1")
    before = (tmp_path / "sources.yaml").read_bytes()
    assert not add(tmp_path, "a:1").is_new
    second = add(tmp_path, "a-1")
    with pytest.raises(HarnessError, match="never changes"):
        add(tmp_path, "a:1", second.pin.path)
    with pytest.raises(HarnessError, match="another scope"):
        add(tmp_path, "a:1", scope="staff")
    assert first.pin.path != second.pin.path
    assert (tmp_path / "sources.yaml").read_bytes().startswith(before)
    assert refs(tmp_path) == ["a:1", "a-1"]


def test_start_up_uses_the_table_that_the_import_built(tmp_path):
    add(tmp_path)
    (path,) = (tmp_path / "cache").iterdir()
    built = path.stat().st_ino
    assert refs(tmp_path) == ["new"]
    assert [each.stat().st_ino for each in (tmp_path / "cache").iterdir()] == [built]
