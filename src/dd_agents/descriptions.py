"""The dataset-description checker. It reads its input, and the project that the call names."""

import re
from collections.abc import Iterator
from datetime import date

from pydantic import BaseModel, Field

from dd_sdk import Answer, Grounded, Run, agent

MIN_WORDS = 20
_PLACEHOLDER = re.compile(r"\b(TODO|TBD|TBC|FIXME|XXX+|(?i:lorem ipsum))\b")
_FILE_NAME = re.compile(r"\S+\.(csv|tsv|xlsx?|zip|txt|json|nc)", re.IGNORECASE)


class Creator(BaseModel):
    name: str = Field(max_length=500)
    orcid: str | None = Field(None, max_length=100)


class DatasetDescription(BaseModel):
    description: str = Field(max_length=50_000)
    title: str = Field("", max_length=1000)
    creators: list[Creator] = Field([], max_length=1000)
    licence: str = Field("", max_length=1000)
    keywords: list[str] = Field([], max_length=200)
    issued: str = Field("", max_length=100, description="YYYY, YYYY-MM or YYYY-MM-DD")


class Gap(BaseModel):
    field: str
    advice: str


class DescriptionReport(Grounded):
    ready: bool
    gaps: list[Gap]


@agent("description-checker", grounding_mode="input_only", emits=(DescriptionReport,))
async def description_checker(dataset: DatasetDescription, run: Run) -> Answer:
    """Lists what a dataset's description lacks before it is fit to deposit."""
    if run.project:
        dataset = _filled_in(dataset, run.project["fields"])
    gaps = [Gap(field=field, advice=advice) for field, advice in _gaps(dataset)]
    report = DescriptionReport(ready=not gaps, gaps=gaps, grounded_on=[run.cite_input()])
    fields = ", ".join(dict.fromkeys(gap.field.partition("/")[0] for gap in gaps))
    return Answer(report, f"Needs work: {fields}." if gaps else "The description is ready.")


def _filled_in(dataset: DatasetDescription, fields: dict[str, list[str]]) -> DatasetDescription:
    """What the input leaves empty is taken from the project."""
    known = {
        **{name: " ".join(fields.get(name, ())) for name in ("title", "description", "licence")},
        "creators": [Creator(name=name[:500]) for name in fields.get("creator", ())],
        "keywords": fields.get("subject", []),
        "issued": fields.get("publication_year", [""])[0],
    }
    return dataset.model_copy(update={k: v for k, v in known.items() if not getattr(dataset, k)})


def _gaps(dataset: DatasetDescription) -> Iterator[tuple[str, str]]:
    title = dataset.title.strip()
    if not title:
        yield "title", "Give a title."
    elif _FILE_NAME.fullmatch(title):
        yield "title", "This is a file name. Say what was measured, where and when."
    # Chinese and Japanese put no spaces between words, which are about two characters long.
    if len(re.findall(r"[\u3040-\u9fff]{1,2}|\S+", dataset.description)) < MIN_WORDS:
        yield "description", "Say at more length what the data are and their origin."
    for field in ("title", "description", "licence"):
        if left := _PLACEHOLDER.search(getattr(dataset, field)):
            yield field, f"Replace the placeholder {left[0]!r}."
    if not dataset.creators:
        yield "creators", "Name at least one creator."
    for position, creator in enumerate(dataset.creators):
        if not creator.name.strip():
            yield f"creators/{position}/name", "Give the creator's name."
        if creator.orcid and not _is_orcid(creator.orcid):
            yield f"creators/{position}/orcid", "This is not an ORCID iD. Look for a typing slip."
    if not dataset.licence.strip():
        yield "licence", "State a licence. Without one, nobody may reuse the data."
    if not any(keyword.strip() for keyword in dataset.keywords):
        yield "keywords", "Add keywords, so that the dataset can be found."
    if not _is_date(dataset.issued.strip()):
        yield "issued", "Give the date of issue as YYYY, YYYY-MM or YYYY-MM-DD."


def _is_orcid(given: str) -> bool:
    """The last character is an ISO 7064 MOD 11-2 check digit."""
    digits = re.sub(r"^(https?://)?(www\.)?orcid\.org/|[- ]", "", given.strip()).upper()
    if not re.fullmatch(r"[0-9]{15}[0-9X]", digits):
        return False
    total = 0
    for digit in digits[:-1]:
        total = (total + int(digit)) * 2
    return "0123456789X"[(12 - total) % 11] == digits[-1]


def _is_date(given: str) -> bool:
    try:
        date.fromisoformat(f"{given}-01-01"[:10])
    except ValueError:
        return False
    return len(given) in (4, 7, 10)
