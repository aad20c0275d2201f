"""Files as people save them, through `import_source`."""

import csv
import gzip
import io
import json
import zipfile
from datetime import date, datetime

import openpyxl
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import shared_file

from dd_harness.base.errors import HarnessError
from dd_harness.sources import importing
from dd_harness.sources.importing import import_source
from dd_harness.sources.workbook import shown

RECORDS = [
    {"id": "007", "name": "Université, Montréal", "version": "1.10"},
    {"id": "NA", "name": 'The "Ark"', "version": "no"},
]
CANONICAL = (
    '{"id":"007","name":"Université, Montréal","version":"1.10"}\n'
    '{"id":"NA","name":"The \\"Ark\\"","version":"no"}\n'
).encode()
HEADER, *ROWS = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]
KEYED = {r["id"]: {k: v for k, v in r.items() if k != "id"} for r in RECORDS}


def table(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows or [HEADER, *ROWS])
    return text.getvalue()


def workbook(formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def zipped(members):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return saved.getvalue()


def imported(folder, name, content=None, id_field="id", **read_as):
    if content is not None:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    keys = {"snapshot_refs": [f"v{len(list(folder.glob('data/*')))}"], "id_field": id_field}
    given = str(folder / name)
    return import_source(given, keys | {"read_as": read_as}, folder / "pins.yaml", folder / "cache")


def records(*arguments, **options):
    lines = imported(*arguments, **options).pin.path.read_bytes().splitlines()
    return [json.loads(line) for line in lines]


JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAME = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "utf16-without-mark.csv": table().encode("utf-16-le"),
    "windows.csv": table().encode("cp1252"),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\r\n" + table(delimiter=";"),
    "old-mac.csv": table(lineterminator="\r"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "tabs.tsv": table(delimiter="\t"),
    "empty-rows.csv": table([], HEADER, ["", "", ""], ROWS[0], [], ROWS[1], [" "]),
    "title.csv": table(["Repositories, 2024", "", ""], ["ID"], [], HEADER, *ROWS, delimiter=";"),
    "case.csv": table([" ID", "Name ", "VERSION"], *ROWS),
    "padded.csv": table(*([*row, "", ""] for row in [HEADER, *ROWS])),
    "joined.csv": table(HEADER, ROWS[1], HEADER, ROWS[0]),
    "total.csv": table(HEADER, *ROWS, ["Total", "", "1.10"]),
    "decomposed.csv": table().replace("é", "e\u0301"),
    "lines.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "no-extension": JSONL,
    "array.json": json.dumps(RECORDS[::-1], indent=2).encode("utf-16"),
    "under-key.json": json.dumps({"version": 3, "makers": [{"name": "x"}], "items": RECORDS}),
    "nested.json": json.dumps({"header": {"ms": 1}, "response": {"docs": RECORDS}}),
    "keyed.json": json.dumps(KEYED),
    "keyed-under-key.json": json.dumps({"items": KEYED}),
    "list.yaml": yaml.safe_dump(RECORDS).replace("'", ""),
    "keyed.yml": yaml.safe_dump(KEYED).replace("'", ""),
    "documents.yaml": yaml.safe_dump_all(RECORDS),
    "book.xlsx": workbook(Notes=[["About"]], Data=[["A title"], [], HEADER, *ROWS]),
    "table.csv.gz": gzip.compress(table().encode()),
    "lines.gz": gzip.compress(JSONL.encode()),
    "table.zip": zipped({"a/x.csv": table(), "a/Thumbs.db": "\0", "__MACOSX/a/._x.csv": "\0"}),
    "book.zip": zipped({"x.xlsx": workbook(Data=[HEADER, *ROWS])}),
    "pages.zip": zipped({f"{n}.json": json.dumps(r) for n, r in enumerate(RECORDS)}),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_records_give_the_same_bytes(tmp_path, name):
    assert imported(tmp_path, name, SAME[name]).pin.path.read_bytes() == CANONICAL


LAUGHS = "- id: a\n  a0: &a0 [xxxxxxxxxx]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
BAD = {
    "twice.csv": ("id,n\na,1\n\nb,2\na,3\n", r":5: .*duplicate id 'a', first on row 2"),
    "no-id.csv": ("id,n\na,1\n,2\n", r":3: .*missing its id"),
    "no-column.csv": ("key;n\na;1\n", r":1: no column is named 'id'.*'key', 'n'"),
    "two-columns.csv": ("id,ID\na,b\n", r":1: columns 1 and 2 .*--keep-case"),
    "long-row.csv": ("id,n\na,Smith, Jones\n", r":2: the row has 3 cells and the header 2"),
    "footer.csv": ("id,n\na,1\nExported today\n", r":3: .*one cell.*--last-row"),
    "open-quote.csv": ('id,n\na,"x\nb,y\n', r":2: the quotes are wrong"),
    "delimiters.csv": ("id,a;id\n1,2;3\n", r":1: the delimiter could be ',' or ';'"),
    "mixed.csv": (b"id,n\na,\xc3\xa9\nb,\xe9\n", r":3: this line is not UTF-8, though line 2 is"),
    "header.csv": ("id,n\n", "holds no records"),
    "empty.csv": ("", "has no rows"),
    "nul.csv": ("id,n\na,b\0\n", ":2: holds a NUL"),
    "twice.jsonl": ('{"id":1}\n{"id":"1"}\n', r":2: .*duplicate id '1', first on line 1"),
    "no-id.json": ('[{"id":"a"},{"ID":"b"}]', r":1: record 2 is missing its id.*it has 'ID'"),
    "float-id.json": ('[{"id":1.5}]', "an id is text or a whole number"),
    "scalar.json": ('[{"id":"a"},\n3]', r":2: record 2 is 3, not an object"),
    "cut.json": ('[{"id":"a"},\n{"id":"b"}', r":2: not JSON .*the end of the file"),
    "broken.jsonl": ('{"id":"a"}\n{"id":b}\n', r":2: not JSON"),
    "key-twice.jsonl": ('{"id":"a","n":1,"n":2}', r":1: .*duplicate key"),
    "keyed-twice.json": ('{"a":{"n":1},\n"a":{"n":2}}', r":2: .*duplicate id 'a'"),
    "big-number.jsonl": ('{"id":"a","n":9007199254740993}', r":1: .*cannot be hashed"),
    "two-arrays.json": ('{"a":[{"id":1}],"b":[{"id":2}]}', "give --key a or --key b"),
    "key-differs.json": ('{"a":{"id":"b"}}', "has the key 'a' but the id 'b'"),
    "deep.json": ("[" * 100_000, "deeper than the limit"),
    "huge.jsonl": (json.dumps({"id": "a", "t": "x" * 5_000_000}), "over the limit of 1048576"),
    "twice.yaml": ("- id: a\n- id: b\n- id: a\n", r":3: .*duplicate id 'a', first on line 1"),
    "aliases.yaml": (LAUGHS, "aliases stand for over the limit"),
    "entity.xml": ('<!DOCTYPE a [<!ENTITY e "x">]>\n<a>&e;</a>', ":1: a DTD is not read"),
    "other.xml": ("<a><b/></a>", "has no <repository> element"),
    "sheets.xlsx": (workbook(A=[HEADER, *ROWS], B=[HEADER, *ROWS]), "'A' or 'B'; give --sheet"),
    "formula.xlsx": (workbook(A=[["id", "n"], ["a", "=1+1"]]), ":2: the formula in B2 has no"),
    "damaged.xlsx": (zipped({"[Content_Types].xml": "<"}), "not a readable xlsx"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-12], "cannot be unpacked"),
    "cut.zip": (zipped({"x.csv": table()})[:-30], "cannot be unpacked"),
    "mixed.zip": (zipped({"a.csv": table(), "b.jsonl": JSONL}), "duplicate id .*a.csv"),
    "absent.csv": (None, "cannot be read"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_its_place_and_cause_and_nothing_is_written(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(HarnessError, match=message) as raised:
        imported(tmp_path, name, content)
    assert name in str(raised.value)
    assert {path.name for path in tmp_path.iterdir()} <= {name}


@pytest.mark.parametrize(
    ("name", "option", "expected"),
    [
        ("two-columns.csv", {"keep_case": True}, {"id": "a", "ID": "b"}),
        ("footer.csv", {"last_row": 2}, {"id": "a", "n": "1"}),
        ("delimiters.csv", {"delimiter": ";"}, {"id": "3", "id,a": "1,2"}),
        ("mixed.csv", {"encoding": "cp1252"}, {"id": "a", "n": "Ã©"}),
        ("two-arrays.json", {"key": "b"}, {"id": 2}),
        ("key-differs.json", {"id_from": ["id"]}, {"id": "b"}),
        ("sheets.xlsx", {"sheet": "b"}, RECORDS[0]),
        ("mixed.zip", {"member": "*.jsonl"}, RECORDS[0]),
    ],
)
def test_the_option_that_a_message_names_settles_the_doubt(tmp_path, name, option, expected):
    assert records(tmp_path, name, BAD[name][0], **option)[0] == expected


def test_guesses_are_reported(tmp_path):
    notes = imported(tmp_path, "a.csv", b"Title\nid,n\n\xe9,3\nTotal,3\n").notes
    assert "Windows-1252" in notes[0]
    assert "the header is row 2" in notes[1]
    assert "row 4 was left out as a total" in notes[2]


def test_a_database_tsv_keeps_its_bare_quotes(tmp_path):
    assert records(tmp_path, "a.tsv", 'id\tn\na\t"Ark" II\n') == [{"id": "a", "n": '"Ark" II'}]


@given(st.lists(st.text(',;|\t"\n aé1', max_size=6).map(str.strip), min_size=2, max_size=4))
@settings(max_examples=12)
def test_any_cells_come_back_under_any_delimiter(tmp_path_factory, cells):
    names = [f"c{n}" for n in range(len(cells))]
    for delimiter in ",;\t":
        content = table(["id", *names], ["x", *cells], delimiter=delimiter)
        found = records(tmp_path_factory.mktemp("cells"), "a.csv", content)
        assert found == [{"id": "x", **dict(zip(names, cells, strict=True))}]


def test_workbook_cells_are_what_a_person_sees(tmp_path):
    rows = [["id", "version", "day", "open", "sum"], [7, 1.1, date(2024, 5, 21), True, 0.1 + 0.2]]
    found = records(tmp_path, "a.xlsx", workbook({"A2": "000", "B2": "0.00"}, A=rows))
    assert found == [
        {"id": "007", "version": "1.10", "day": "2024-05-21", "open": "TRUE", "sum": "0.3"}
    ]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (12.0, "General", "12"),
        (1e15, "General", "1000000000000000"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (0, "0.00", "0.00"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (-5, "0.0;(0.0)", "(5.0)"),
        (-5, "0.0", "-5.0"),
        (42, '"ID-"0000', "ID-0042"),
        (3178471, "0000-0000", "0317-8471"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
        (1234.5, "0.00E+00", "1234.5"),
        (datetime(2024, 5, 21, 9, 30), "d/m/yy h:mm", "2024-05-21 09:30:00"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_number_formats(value, number_format, text):
    assert shown(value, number_format) == text


def test_yaml_types_only_what_json_writes_back_the_same(tmp_path):
    text = "- {id: 1, a: 1.5, b: true, c: ~, d: 1.0, e: 0x1F, f: 2024-05-21, <<: {g: '3'}}"
    expected = {"a": 1.5, "b": True, "c": None, "d": "1.0", "e": "0x1F", "f": "2024-05-21"}
    assert records(tmp_path, "a.yaml", text) == [{"id": 1, "g": "3", **expected}]


@pytest.mark.parametrize("shape", ["array", "under a key", "keyed"])
def test_json_larger_than_the_window_is_read_whole(tmp_path, shape):
    many = [{"id": f"{n:03}", "text": f'{n}\\"' + " " * 30_000} for n in range(200)]
    document = {
        "array": many,
        "under a key": {"before": [r["text"] for r in many], "data": {"items": many}, "after": 1},
        "keyed": {record["id"]: {"text": record["text"]} for record in many},
    }[shape]
    assert records(tmp_path, "a.json", json.dumps(document, indent=1)) == many


def test_an_archive_stops_unpacking_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "MAX_UNPACKED_BYTES", 1000)
    for name, content in {
        "a.gz": gzip.compress(b" " * 2000),
        "a.zip": zipped({"a.csv": " " * 2000}),
    }.items():
        with pytest.raises(HarnessError, match="unpacks to over the limit of 1000"):
            imported(tmp_path, name, content)


GUIDE = """---
title: Guide
---
# Linux
## Install
apt
```sh
# not a heading
```
# Windows
## Install
winget
"""


def test_a_folder_is_cut_at_headings_and_ids_outlive_edits(tmp_path):
    (tmp_path / "docs" / "en").mkdir(parents=True)
    (tmp_path / "docs" / "notes.txt").write_text("\n\n".join(["word " * 150] * 4))
    (tmp_path / "docs" / "logo.png").write_bytes(b"\x89PNG\0")
    (guide := tmp_path / "docs" / "en" / "guide.md").write_text(GUIDE)
    before = records(tmp_path, "docs", exclude=["*.png"])
    (tmp_path / "docs" / "logo.png").unlink()
    assert [record["id"] for record in before] == [
        "en/guide.md",
        "en/guide.md#install",
        "en/guide.md#windows/install",
        "notes.txt",
        "notes.txt#~2",
    ]
    assert before[1]["heading"] == "Linux > Install"
    assert before[1]["text"] == "apt\n```sh\n# not a heading\n```"
    archive = {
        f"docs/{n}": (tmp_path / "docs" / n).read_text() for n in ("notes.txt", "en/guide.md")
    }
    assert records(tmp_path, "docs.zip", zipped(archive)) == before
    edited = GUIDE.replace("# Linux", "# News\nNew.\n# Linux").replace("\n", "\r\n")
    guide.write_bytes(edited.encode("utf-8-sig"))
    assert [r["id"] for r in records(tmp_path, "docs") if r not in before] == ["en/guide.md#news"]


def test_the_re3data_list_and_a_full_record_share_their_ids(tmp_path):
    listed = {r["id"]: r for r in records(tmp_path, shared_file("re3data/repositories.xml"))}
    (zenodo,) = records(tmp_path, shared_file("re3data/r3d100010468.xml"))
    assert len(listed) == 3214
    assert listed[zenodo["id"]]["name"] == "Zenodo"
    assert zenodo["repositoryName"] == {"language": "eng", "text": "Zenodo"}
    assert "info@zenodo.org" in zenodo["repositoryContact"]


def test_metadata_standards_take_their_keys_as_ids(tmp_path):
    path = shared_file("metadata_standards.yaml")
    expected = {key: {"id": key, **v} for key, v in yaml.safe_load(path.read_bytes()).items()}
    assert {record["id"]: record for record in records(tmp_path, path)} == expected


def test_penguins_repeat_their_ids_until_two_columns_make_one(tmp_path):
    raw = shared_file("penguins/penguins_raw.csv")
    with pytest.raises(HarnessError, match=r":52: .*duplicate id 'N21A1', first on row 32"):
        imported(tmp_path, raw, id_field="individual id")
    found = records(tmp_path, raw, id_from=["studyName", "Individual ID"])
    assert len(found) == 344
    assert (found[0]["id"], found[0]["delta 15 n (o/oo)"]) == ("PAL0708/N10A1", "8.47827")
    assert len(records(tmp_path, shared_file("penguins/penguins.csv"), id_from=["#"])) == 344
