"""Finds API keys, tokens and passwords: by their issuer's form, or by the label beside them.

Randomness alone is no sign. It would take every hash and UUID for a key. No pattern repeats a
group possessively: Python before 3.11.5 matches that wrongly.
"""

import re
from collections.abc import Iterator

from dd_harness.privacy.passwords import Span, find_passwords, is_words

_FORMS = (
    r"sk-(?:proj|svcacct|admin|ant|or|lf)-[\w-]{20,}",  # OpenAI, Anthropic, OpenRouter, Langfuse
    r"sk-[A-Za-z0-9]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{24,}",  # Stripe
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b",  # AWS
    r"AIza[\w-]{35}|ya29\.[\w.-]{20,}[\w-]|GOCSPX-[\w-]{28}",  # Google
    r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{36,}",
    r"gl(?:pat|dt|rt|ptt|ft|soat|cbt|imt|agent|oas)-[\w-]{20,}",  # GitLab
    r"xox[abeoprs]-\d[A-Za-z0-9-]{10,}|xapp-\d-[A-Za-z0-9-]{20,}",  # Slack
    r"hooks\.slack\.com/services/[\w/]{20,}",
    r"(?:hf|gsk|r8|npm|dop_v1|shp(?:at|ss|ca|pa))_[A-Za-z0-9]{30,}",
    r"(?:xai|pplx)-[A-Za-z0-9]{40,}",
    r"pypi-Ag[\w-]{50,}",
    r"SG\.[\w-]{22}\.[\w-]{43}",  # SendGrid
    r"SK[0-9a-f]{32}\b",  # Twilio
    r"sq0(?:csp|atp)-[\w-]{22,}",  # Square
    r"AGE-SECRET-KEY-1[A-Z0-9]{58}",
    r"\d{8,10}:AA[\w-]{33}",  # Telegram
    r"eyJ[\w-]{8,}+\.[\w-]*+\.[\w-]++(?:\.[\w-]++\.[\w-]++)?",  # a JWS or a JWE
)
_ISSUED = re.compile(rf"(?<![\w-])(?:{'|'.join(_FORMS)})", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r".*?(?:-----END [A-Z0-9 ]{0,40}-----|(?=-----)|\Z)",
    re.DOTALL,
)

_KEY = (
    r"(?:api|access|secret|private|account|subscription|auth|app)[ _-]?key|secret"
    r"|(?<!page)(?<!page_)(?<!next)(?<!next_)(?<!resumption)(?<!continuation)token"
    r"|x-[a-z]{2,20}-key|authorization|bearer"
)
_OPAQUE = r"[\w+/~.-]{15,}[\w+/~-]={0,2}"
_SCHEME = r"(?:(?:bearer|basic|token) )?"
_LABELLED = re.compile(
    rf"(?:{_KEY})(?: is\b)?[\s\"'`\\:=>*]{{1,8}}{_SCHEME}({_OPAQUE})", re.ASCII | re.IGNORECASE
)
_KEY_FIELD = re.compile(rf"(?:{_KEY})s?$", re.IGNORECASE)
_FIELD_VALUE = re.compile(rf"{_SCHEME}({_OPAQUE})", re.ASCII | re.IGNORECASE)


def find_keys(text: str, field: str) -> Iterator[Span]:
    """`field` is the name under which the text stands in a JSON object."""
    yield from find_passwords(text, field)
    whole = _KEY_FIELD.search(field) and _FIELD_VALUE.fullmatch(text)
    if whole and not is_words(whole[1]):
        yield whole.span(1)
    if len(text) < 12:
        return
    yield from (found.span() for found in _PRIVATE_KEY.finditer(text))
    yield from (found.span() for found in _ISSUED.finditer(text))
    yield from (found.span(1) for found in _LABELLED.finditer(text) if not is_words(found[1]))
