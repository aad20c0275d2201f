"""Which store a deployment has, and how to open it."""

import re
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from dd_harness.config import Mistake

_DATABASE_URL = re.compile(r"postgres(ql)?://([^@/?\s]*@)?[^@\s]*")


def _database_url(url: SecretStr) -> SecretStr:
    """A password with a bare `@` or `/` would be read as a host, and quoted in errors."""
    text = url.get_secret_value().strip()
    if not text.startswith(("postgresql://", "postgres://")):
        raise Mistake("give a URL such as postgresql://user:password@host:5432/database")
    if not (_DATABASE_URL.fullmatch(text) and text.isprintable()) or re.search(
        "%(?![0-9a-fA-F]{2})", text
    ):
        raise Mistake("percent-encode each @, /, ?, % and space in the URL's user and password")
    return SecretStr(text)


DatabaseUrl = Annotated[SecretStr, AfterValidator(_database_url)]
