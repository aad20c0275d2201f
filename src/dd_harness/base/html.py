"""Parts of an HTML page that stands alone and loads nothing. Text in them is never markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5b6678; --line: #dde2ea; --paper: #fff;
  --candidate: #5b9bf0; --baseline: #c2c9d4; --good: #15703c; --bad: #b3261e }
@media (prefers-color-scheme: dark) { :root { --ink: #e8ecf3; --faint: #a0aabb; --line: #333b49;
  --paper: #14181f; --candidate: #2f6fca; --baseline: #586174; --good: #62d38f; --bad: #ff8f87 } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
.PASSED { color: var(--good) } .FAILED, .INTERRUPTED, .REGRESSED, .ERROR { color: var(--bad) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem }
dt, th, .note { color: var(--faint) } dd { margin: 0; overflow-wrap: anywhere }
.note { margin: 0 0 .8rem; font-size: .9rem }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  gap: 0 3rem }
.chart { display: grid; grid-template-columns: fit-content(45%) 1fr; gap: .6rem .8rem;
  align-items: center; overflow-wrap: anywhere }
.line { display: grid; grid-template-columns: 1fr 6.5rem; gap: .6rem; align-items: center;
  font-size: .85rem; font-variant-numeric: tabular-nums }
svg { width: 100%; height: 16px; overflow: visible } line { stroke: var(--ink) }
.track { fill: none; stroke: var(--line) }
.candidate { fill: var(--candidate); border-color: var(--candidate) }
.baseline { fill: var(--baseline); border-color: var(--baseline) }
.key { border-left-width: .9em; border-left-style: solid; padding: 0 1em 0 .4em }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0;
  border-bottom: 1px solid var(--line); font-variant-numeric: tabular-nums }
.scores td, th { white-space: nowrap } .cases td { font-size: .9rem }
.cases td + td { overflow-wrap: anywhere; min-width: 9rem } .cases p { margin: 0 }
"""


def document(title: str, *content: Element) -> bytes:
    style = Element("style")
    style.text = _STYLE
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )
    whole = tag("html", head, tag("body", *content), lang="en")
    return f"<!doctype html>\n{tostring(whole, 'unicode', method='html')}\n".encode()


def bar_of(side: str, length: float, span: tuple[float, float], words: str) -> Element:
    """A length and a range, as parts of the whole width, with words beside them."""
    low, high = (f"{end:.2%}" for end in span)
    shapes = [
        tag("rect", class_="track", width="100%", height="16"),
        tag("rect", class_=side, width=f"{length:.2%}", height="16"),
    ]
    if low != high:
        shapes.append(tag("line", x1=low, x2=high, y1="8", y2="8"))
        shapes += [tag("line", x1=end, x2=end, y1="4", y2="12") for end in (low, high)]
    drawn = tag("svg", *shapes, role="img", aria_label=f"{side}: {words}")
    return tag("div", drawn, tag("span", words), class_="line")


def grid(kind: str, headings: list[str], rows: Iterable[Iterable[str | Element]]) -> Element:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=kind), class_="wide")


def tag(name: str, /, *content: str | Element, **attributes: str) -> Element:
    """Text comes before any element. The serialiser escapes it, so it can never be markup."""
    named = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    element = Element(name, named)
    element.text = "".join(readable(part) for part in content if isinstance(part, str))
    element.extend([part for part in content if isinstance(part, Element)])
    return element


def readable(text: str) -> str:
    """XML cannot hold a control character, and a page would hide it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
