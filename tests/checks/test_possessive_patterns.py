"""Patterns match alike on every Python that is supported."""

import ast
import re

from support.processes import ROOT


def test_no_pattern_holds_on_to_a_group():
    """Python 3.11.2, which Debian 12 has, mismatches possessive groups. One class is safe."""
    holding = re.compile(r"(?<!\()\)(?:[*+?]|\{+[\d,]+\}+)\+|\(\?>")
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "src").rglob("*.py")
        if holding.search(source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and holding.search(_outside_classes(node.value))
    ]
    assert found == []


def _outside_classes(value):
    return re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "x", value) if isinstance(value, str) else ""
