"""An import keeps all of a file's text, says what it left out, or stops and names the doubt."""

import io
import json
import zipfile
from datetime import timedelta

import openpyxl
import pytest

from dd_harness.base.errors import HarnessError
from dd_harness.sources.workbook import shown
from sources.test_source_formats import imported, records, workbook, zipped

MILLS = ['"Old mill', "Weir", 'Pipe 12"', "Ford"]


@pytest.mark.parametrize("delimiter", "\t,;")
def test_stray_quotes_swallow_no_rows(tmp_path, delimiter):
    text = "".join(f"{i}{delimiter}{n}\n" for i, n in [("id", "n"), *enumerate(MILLS, 1)])
    with pytest.raises(HarnessError, match=r":2: a quote joins .*--quotes text"):
        imported(tmp_path, "a.csv", text)
    assert [record["n"] for record in records(tmp_path, "a.csv", quotes="text")] == MILLS
    assert len(records(tmp_path, "a.csv", quotes="syntax")) == 2


@pytest.mark.parametrize(
    "rows",
    [
        '1,"Old mill,x\n2,Weir,y\n3,z,Pipe 12"\n',
        '1,"Old mill,x\n2,Weir\n3,Pipe 12",z\n',
        '1,"Old mill,x\n2,z,Pipe 12"\n',
    ],
)
@pytest.mark.parametrize("delimiter", "\t,")
def test_stray_quotes_in_different_columns_swallow_no_rows(tmp_path, rows, delimiter):
    with pytest.raises(HarnessError, match=":2: a quote joins"):
        imported(tmp_path, "a.csv", f"id,a,b\n{rows}4,Ford,w\n".replace(",", delimiter))


def xml(text, encoding):
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>'
    return f'{declaration}<repository id="1"><n>{text}</n></repository>'.encode(encoding)


WHOLE = {
    "database.tsv": ('id\tn\n1\t"Ark"\n2\tPipe 12"\n', ['"Ark"', 'Pipe 12"']),
    "spreadsheet.tsv": ('id\tn\n1\t"a\nb"\n2\t"12"""\n', ["a\nb", '12"']),
    "letter.csv": ('id,n\n1,"Dear Ann\nthanks, Bob"\n', ["Dear Ann\nthanks, Bob"]),
    "spaces.csv": ('id,n\n1,"a  \n""b"" \nc"  \n', ['a  \n"b" \nc']),
    "sum.csv": ("id;n\na;1.200,5\nb;3\nSumme;1.203,5\n", ["1.200,5", "3"]),
    "spaces.yaml": ("- id: 1 \n  n: |\n    a  \n    b\n", ["a  \nb\n"]),
    "tab.yaml": ("- id: 1\n\t\n  n: a\t\n", ["a"]),
    "merge.yaml": ('- {id: 1, n: {"<<": []}}', [{"<<": []}]),
    "mixed.xml": (xml("Use <b>CC0</b> now", "utf-8"), [{"b": "CC0", "text": "Use CC0 now"}]),
    "break.xml": (xml("a<br/>b", "utf-8"), [{"br": "", "text": "a\nb"}]),
    "markup.xml": (
        xml("<b>Not</b> <i>free</i> <b>ever</b>", "utf-8"),
        [{"b": ["Not", "ever"], "i": "free", "text": "Not free ever"}],
    ),
    "polish.xml": (xml("Łódź", "iso-8859-2"), ["Łódź"]),
    "japanese.xml": (xml("東京大学", "shift_jis"), ["東京大学"]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_text_comes_through_whole(tmp_path, name):
    content, expected = WHOLE[name]
    assert [record["n"] for record in records(tmp_path, name, content)] == expected


def test_a_heading_with_nothing_under_it_is_a_record(tmp_path):
    found = records(tmp_path, "a.md", "# Guide\n## Do not cite\n## Use\nFreely.\n")
    assert [(r["heading"], r["text"]) for r in found] == [
        ("Guide > Do not cite", ""),
        ("Guide > Use", "Freely."),
    ]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (1234567, '#,##0,"K"', "1234567"),
        (5, '[>=1000]0"k";0', "5"),
        (0, "#", "0"),
        (-5, "0.0;[Red]0.0", "-5.0"),
        (timedelta(seconds=-90), "[h]:mm:ss", "-0:01:30"),
        (timedelta(seconds=70.25), "[mm]:ss.00", "0:01:10.25"),
        (timedelta(hours=30), "[h]:mm:ss", "30:00:00"),
    ],
)
def test_no_format_changes_a_number(value, number_format, text):
    assert shown(value, number_format) == text


def twice():
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", "id\n1\n")
        archive.writestr("./a.csv", "id\n2\n")
    return saved.getvalue()


DOUBTS = {
    "option.csv": ("id\n1\n", {"sheet": "A"}, "--sheet does nothing for a csv file"),
    "terms.csv": ("id,n\nmean,2\nsum,7\n", {}, ":3: 'sum' could be a record.*--last-row 3"),
    "russian.csv": ("id,n\n1,Москва\n2,Казань\n".encode("cp1251"), {}, "give --encoding"),
    "pages.json": ('{"a":[{"id":1}]}\n{"b":[{"id":2}]}', {"key": "a"}, ":2: .*no key 'a'"),
    "space.yaml": ("- id: 1\n  n:\xa0a\n  m: b\n", {}, "no-break space"),
    "fence.yaml": ("```yaml\n- id: 1\n```\n", {}, ":1: .*lines of Markdown"),
    "twice.zip": (twice(), {}, "two different files named 'a.csv'"),
    "a.md": ("Words.", {"id_field": "text"}, "another --id-field"),
    "date.xlsx": (workbook({"B2": "d/m/yy"}, A=[["id", "n"], [1, 10**9]]), {}, "B2 is marked"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_stops_the_import(tmp_path, name):
    content, options, message = DOUBTS[name]
    with pytest.raises(HarnessError, match=message):
        imported(tmp_path, name, content, **options)


def annotated():
    book = openpyxl.load_workbook(io.BytesIO(workbook(A=[["id"], ["a"]], B=[["id"], ["b"]])))
    book["B"].sheet_state = "hidden"
    book["A"]["A2"].hyperlink = "https://example.org"
    book.save(saved := io.BytesIO())
    return saved.getvalue()


NOTED = {
    "comments.csv": ("id,n\n#1\na,1\n#2\n", "row 2 was left out as a comment, and 1 more"),
    "repeat.csv": ("id\na\nid\n", "row 3 was left out as a repeat"),
    "short.csv": ('id,a,b\n1,"Old mill,Pipe 12"\n', "row 2 has too few cells"),
    "quoted.tsv": ('id\tn\n1\t"Ark"\n', "row 2 were taken off; --quotes text"),
    "beside.json": (json.dumps({"terms": "CC0", "items": [{"id": 1}]}), "left out: 'terms'"),
    "tag.yaml": ("- {id: 1, n: !Ref a}", "the tag !Ref"),
    "outside.xml": ('<a><repository id="1"/><repo>2</repo></a>', "left out: <repo>"),
    "rounded.xlsx": (workbook({"B2": "0.0"}, A=[["id", "n"], [1, 3.14]]), "holds 3.14, not 3.1"),
    "hidden.xlsx": (annotated(), "hidden sheets were left out: 'B'"),
    "link.xlsx": (annotated(), "link's address"),
    "hidden.zip": (zipped({"a.md": "A", ".old/b.md": "B"}), "'.old/b.md'"),
}


@pytest.mark.parametrize("name", NOTED)
def test_what_is_left_out_is_named(tmp_path, name):
    content, note = NOTED[name]
    assert note in "\n".join(imported(tmp_path, name, content).notes)


def test_a_link_in_a_folder_is_named(tmp_path):
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.md").write_text("A")
    (folder / "b.md").symlink_to("a.md")
    with pytest.raises(HarnessError, match=r"links, which are not followed: 'b\.md'"):
        imported(tmp_path, "docs")
    assert imported(tmp_path, "docs", exclude=["b.md"]).records == 1
