"""PDF, DOCX and HTML files as sections, alone and in folders."""

import io
import re
import shutil
import zipfile

import docx
import pytest
from docx.enum.style import WD_STYLE_TYPE

from dd_harness.base.errors import HarnessError
from dd_harness.sources import documents
from dd_harness.sources.table import Source
from sources.test_source_formats import imported, records, workbook, zipped

PAGE = """<!doctype html><meta charset="iso-8859-2"><title>Policy</title>
<style>td, th {padding: 0 1em}</style><nav>Home</nav><script>track()</script>
<h1>Policy</h1><p>This policy of Łódź holds for all staff and all students, whoever funds them.
<h2>Retention</h2><p>Keep 10<sup>3</sup> files.<p hidden>Old rule.
<ol start=3><li>Deposit.<li>Cite.</ol>
<h2 style="break-before: page">Embargo</h2>
<table><tr><th>Kind<th>Months<tr><td>Thesis<td rowspan=2>12<tr><td>Paper</table>"""


def pdf(*pages, trailer=""):
    """Each page is a list of (size, x, y, text), or its content stream."""
    font = "/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for page in pages:
        if not isinstance(page, str):
            page = "".join(f"BT /F {s} Tf {x} {y} Td ({text}) Tj ET\n" for s, x, y, text in page)
        box = f"/MediaBox[0 0 600 800]/Resources<<{font}>>/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page/Parent 2 0 R{box}>>"]
        objects += [f"<</Length {len(page)}>>stream\n{page}\nendstream"]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R{trailer}>>\n%%EOF".encode()


SCAN = "600 0 0 800 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]"
POLICY = pdf(
    [
        *((16, 50, 700, "Retention"), (10, 50, 680, "Keep all research data until 2035")),
        *((6, 199, 684, "1"), (16, 50, 600, "Embargo"), (10, 50, 580, "It depends on the kind.")),
        *((8, 50, 100, "1 Trials differ."), (8, 50, 30, "Page 1 of 3")),
    ],
    [(10, 50, 700, "Thesis"), (10, 200, 700, "12"), (8, 50, 30, "Page 2 of 3")],
    SCAN,
)


def word():
    document = docx.Document()
    document.sections[0].footer.paragraphs[0].text = "Version 3"
    document.styles.add_style("Ours", WD_STYLE_TYPE.PARAGRAPH).base_style = document.styles[
        "Heading 1"
    ]
    document.add_paragraph("Retention", "Ours")
    for text, style in ("Deposit.", "List Number"), ("Then:", None), ("Cite.", "List Number"):
        document.add_paragraph(text, style)
    document.add_paragraph().add_run("Old rule.").font.hidden = True
    document.add_heading("Fees", 2)
    table = document.add_table(1, 2)
    table.cell(0, 0).text, table.cell(0, 1).text = "Kind", "Euros"
    for n in range(150):
        for cell, text in zip(table.add_row().cells, (f"Kind {n}", "12"), strict=True):
            cell.text = text
    document.save(saved := io.BytesIO())
    return saved.getvalue()


def test_a_mixed_folder_imports_every_kind_and_stops_at_a_file_it_would_leave_out(tmp_path):
    files = {"a.pdf": POLICY, "b.docx": word(), "c.html": PAGE.encode("iso-8859-2")}
    files |= {"d.csv": b"id\nrow\n", "e.md": b"Hello", "art/logo.png": b"\x89PNG"}
    (tmp_path / "in" / "art").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    with pytest.raises(HarnessError, match=r"'art/logo.png' cannot be .*--exclude '\*.png'"):
        imported(tmp_path, "in")
    done = imported(tmp_path, "in", exclude=["art"])
    source = Source(done.pin, tmp_path / "cache")
    found = {record.source_id: record.content for record in source.records()}
    fees = [found.pop(name) for name in ("b.docx#fees", "b.docx#fees~2")]
    assert {name: record.get("text") for name, record in found.items()} == {
        "a.pdf": "Page 1 of 3",
        "a.pdf#retention": "Keep all research data until 2035^1\n\n1 Trials differ.",
        "a.pdf#embargo": "It depends on the kind.\nThesis | 12",
        "b.docx": "Version 3",
        "b.docx#retention": "1. Deposit.\n\nThen:\n\n2. Cite.",
        "c.html#policy": "This policy of Łódź holds for all staff and all students, whoever funds them.",  # noqa: E501
        "c.html#retention": "Keep 10^3 files.\n3. Deposit.\n4. Cite.",
        "c.html#embargo": "| Kind | Months |\n| Thesis | 12 |\n| Paper | 12 |",
        "e.md": "Hello",
        "row": None,
    }
    assert (found["a.pdf#embargo"]["page"], found["a.pdf#embargo"]["last_page"]) == (1, 2)
    assert all(piece["text"].startswith("| Kind | Euros |\n| Kind ") for piece in fees)
    assert sum(piece["text"].count("| 12 |") for piece in fees) == 150
    for note in "no text, on page 3", "b.docx: left out: hidden text", "hidden text, navigation":
        assert note in "\n".join(done.notes)
    hits = {hit.source_id for hit in source.search("embargoes", 9)}
    assert hits == {"a.pdf#embargo", "c.html#embargo"}


def test_a_word_broken_at_a_line_s_end_is_whole_and_a_compound_keeps_its_hyphen(tmp_path):
    lines = [
        "a long term of storage is stor-",
        "age for the tradi-",
        "tional and long-",
        "term use",
    ]
    content = pdf([(10, 50, 700 - 12 * n, line) for n, line in enumerate(lines)])
    (record,) = records(tmp_path, "a.pdf", content)
    assert (
        record["text"] == "a long term of storage is storage for the traditional and long-term use"
    )


REFUSED = {
    "scan.pdf": (pdf(SCAN, "BT /F 8 Tf 9 9 Td (Scanned by X) Tj ET " + SCAN), {}, "is a scan"),
    "locked.pdf": (pdf([(10, 50, 700, "Secret")], trailer=LOCK), {}, "is encrypted"),
    "locked.docx": (b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), {}, "is encry"),
    "cut.pdf": (POLICY[:30], {}, "not a readable PDF"),
    "raw.pdf": (POLICY, {"format": "text"}, "its format is pdf, not text"),
    "slides.pptx": (zipped({"[Content_Types].xml": "", "ppt/a.xml": ""}), {}, "a presentation"),
    "empty.html": ("<html><script>draw()</script>", {}, "has no text"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_document_that_cannot_be_read_is_refused_as_what_it_is(tmp_path, name):
    content, options, message = REFUSED[name]
    with pytest.raises(HarnessError, match=f"{name}: .*{message}"):
        imported(tmp_path, name, content, **options)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_document_is_given_up_at_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "DEADLINE_S", 0)
    with pytest.raises(HarnessError, match="took over the limit of 0 s"):
        imported(tmp_path, "download", POLICY)


@pytest.mark.parametrize(
    "looks", ["<fills><fill/></fills>", '<fills><fill a="b"><c/></fill></fills>']
)
def test_a_workbook_s_looks_do_not_matter(tmp_path, looks):
    with zipfile.ZipFile(io.BytesIO(workbook({"A2": "000"}, A=[["id"], [7]]))) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    parts["xl/styles.xml"], changed = re.subn("<fills.*</fills>", looks, parts["xl/styles.xml"])
    assert changed and records(tmp_path, "a.xlsx", zipped(parts)) == [{"id": "007"}]


@pytest.mark.full
def test_a_page_that_chromium_printed(tmp_path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content(PAGE)
        printed = [page.pdf(), page.pdf(outline=True, tagged=True)]
    for content in printed:
        found = {record["id"]: record for record in records(tmp_path, "a.pdf", content)}
        assert found["a.pdf#retention"]["text"] == "Keep 10^3 files.\n\n3. Deposit.\n\n4. Cite."
        assert found["a.pdf#embargo"]["heading"] == "Policy > Embargo"
        assert found["a.pdf#embargo"]["page"] == 2
