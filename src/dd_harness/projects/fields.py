"""The names of a project's descriptive fields: DataCite's, in snake case, and any others."""

import re
from typing import Annotated

from pydantic import AfterValidator

_OTHER_NAMES = {
    "abstract": "description",
    "author": "creator",
    "authors": "creator",
    "contributors": "contributor",
    "creators": "creator",
    "geolocation": "geo_location",
    "keyword": "subject",
    "keywords": "subject",
    "license": "licence",
    "rights": "licence",
    "subjects": "subject",
    "year": "publication_year",
}


def field_name(given: str) -> str:
    """`PublicationYear`, `publication-year` and `year` are one field."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]+", "_", given.strip()).lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise ValueError("a field's name is up to 64 letters, digits and underscores")
    return _OTHER_NAMES.get(name, name)


FieldName = Annotated[str, AfterValidator(field_name)]
