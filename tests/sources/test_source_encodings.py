"""The documented encodings read alike, however short or long the file is."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dd_harness.base.errors import HarnessError
from dd_harness.base.text import decode
from sources.test_source_formats import imported, records

MARKED = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=12))
@example("id;n\n1;ÅÄÖ\n")
@example("# coding: cp1252\né")
@example("a,b\n1,2\n\x1a")
@example("+/v8 a")
@settings(max_examples=150)
def test_unicode_is_read_exactly_and_written_back_the_same(text):
    for raw in (text.encode(), *(f"\ufeff{text}".encode(name) for name in MARKED)):
        decoded = decode(raw)
        assert decoded.text == text
        assert decoded.encode(text) == raw


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["{}", "id\né", "a: ½ £5 ±3°\n", "x: “a” \u2013 b…\n", "n;ÅÄÖ\n"])
def test_a_short_file_without_a_mark_is_read_exactly(text, encoding):
    assert decode(text.encode(encoding)).text == text


@pytest.mark.parametrize(
    "raw", [b"\0\0\0\0", b"id,n\na,b\0\n", b"a\x81", "ab".encode("utf-16")[:-1]]
)
def test_other_bytes_are_not_text(raw):
    assert decode(raw) is None


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-be", "utf-32"])
def test_the_only_accent_may_be_on_the_last_line(tmp_path, encoding):
    text = "id,n\n" + "".join(f"{n},{'a' * 5000}\n" for n in range(40)) + "z,é\n"
    assert records(tmp_path, "a.csv", text.encode(encoding))[-1]["n"] == "é"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_sample_cuts_no_character(tmp_path, encoding, shift):
    cell = "a" * shift + "😀東" * 2000
    assert records(tmp_path, "a.csv", f"id,n\n1,{cell}\n".encode(encoding))[0]["n"] == cell


@pytest.mark.parametrize(("first", "last"), [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_two_encodings_far_apart_stop_the_import(tmp_path, first, last):
    content = f"id,n\n1,é\n2,{'a' * 200_000}\n".encode(first) + "3,é\n".encode(last)
    with pytest.raises(HarnessError, match=r":[24]: this line is not UTF-8, though line [24] is"):
        imported(tmp_path, "a.csv", content)


def test_a_guess_of_windows_1252_shows_its_reading_and_how_to_mend_it(tmp_path):
    text = "id;town\n" + "".join(f"{n};Kraków\n" for n in range(50)) + "a;Łódź\nb;Dvůr Králové\n"
    (note,) = imported(tmp_path, "a.csv", text.encode("cp1250")).notes
    assert "Windows-1252: 'Kraków', '£ódŸ', 'Dvùr', 'Králové';" in note
    assert "--encoding, such as cp1250" in note
    told, clean = imported(tmp_path, "a.csv", encoding="cp1250"), imported(tmp_path, "b.csv", text)
    assert (told.pin.sha256, told.notes) == (clean.pin.sha256, [])
