"""Brackets the long chains of a CEL expression, since the parser takes 32 operations in depth."""

from collections.abc import Container, Iterable

_GROUP = 6
_MAX_LENGTH = 2**16
"""Conditions are written twice, so without this a chain within conditions could grow and grow."""
_BELOW_A_SUM = {"&&", "||", "<", "<=", ">", ">=", "==", "!=", "in"}


def bracketed(tokens: Iterable[str]) -> str:
    """The same expression, with its sums and its chains of `? :` in groups.

    Only the rounding of a long sum of doubles can differ.
    """
    levels: list[list[str]] = [[]]
    for token in tokens:
        if token in ("(", "[", "{"):
            levels.append([token])
        elif token in (")", "]", "}") and len(levels) > 1:
            opening, *inside = levels.pop()
            items, _ = _split(inside, {","})
            levels[-1].append(opening + ",".join(map(_choices, items)) + token)
        else:
            levels[-1].append(token)
    return " ".join(map(_choices, levels))


def _split(tokens: list[str], marks: Container[str]) -> tuple[list[list[str]], list[str]]:
    """What stands between the marks, and the marks."""
    pieces: list[list[str]] = [[]]
    for token in tokens:
        if token in marks:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces, [token for token in tokens if token in marks]


def _joined(pieces: list[str], marks: list[str]) -> str:
    return " ".join(f"{piece} {mark}" for piece, mark in zip(pieces, [*marks, ""], strict=True))


def _choices(tokens: list[str]) -> str:
    between, marks = _split(tokens, {"?", ":"})
    pieces = [_relations(piece) for piece in between]
    if marks[:1] == [":"]:  # an entry of a map
        return f"{pieces[0]} : {_chosen(pieces[1:], marks[1:])}"
    return _chosen(pieces, marks)


def _chosen(pieces: list[str], marks: list[str]) -> str:
    """Asks first whether any condition of the first half holds, and then which."""
    count = len(marks) // 2
    if count <= _GROUP or marks != ["?", ":"] * count or sum(map(len, pieces)) > _MAX_LENGTH:
        return _joined(pieces, marks)
    cut = count // 2 * 2
    first = _chosen([*pieces[:cut], "null"], marks[:cut])
    return f"{' || '.join(pieces[:cut:2])} ? ({first}) : {_chosen(pieces[cut:], marks[cut:])}"


def _relations(tokens: list[str]) -> str:
    sums, marks = _split(tokens, _BELOW_A_SUM)
    return _joined([_sum(one) for one in sums], marks)


def _sum(tokens: list[str]) -> str:
    terms = [" ".join(term) for term in _split(tokens, {"+"})[0]]
    while len(terms) > _GROUP:
        terms = [f"({' + '.join(terms[at : at + _GROUP])})" for at in range(0, len(terms), _GROUP)]
    return " + ".join(terms)
