"""Finds API keys, tokens and passwords: by their issuer's form, or by the label beside them.

Randomness alone is no sign. It would take every hash and UUID for a key.
"""

import re
from collections.abc import Iterator

Span = tuple[int, int]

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
    r"(?:[^-]++|-(?!----))*+(?:-----END [A-Z0-9 ]{0,40}-----)?"
)
_IN_URL = re.compile(r"://[^\s:/@\[]{0,128}+:([^\s/@\[]{1,256}+)@")

_KEY = (
    r"(?:api|access|secret|private|account|subscription|auth|app)[ _-]?key|secret"
    r"|(?<!page)(?<!page_)(?<!next)(?<!next_)(?<!resumption)(?<!continuation)token"
    r"|x-[a-z]{2,20}-key|authorization|bearer"
)
_PASSWORD = r"pass(?:word|wd|phrase|wort)"
_OPAQUE = r"[\w+/~.-]{15,}[\w+/~-]={0,2}"
_SCHEME = r"(?:(?:bearer|basic|token) )?"
_LABELLED = re.compile(
    rf"(?:{_KEY})(?: is\b)?[\s\"'`\\:=>*]{{1,8}}{_SCHEME}({_OPAQUE})"
    rf"|{_PASSWORD}(?: is:? |[\"'\\*]{{0,2}} ?[:=])[ \"'`\\*]{{0,4}}"
    r"([^\s\"'`\\&<\[{$*](?:[^\s\"'`\\&<]|&(?!\w{1,40}=)){4,}[^\s\"'`\\&<.,;)])",
    re.ASCII | re.IGNORECASE,
)
_KEY_FIELD = re.compile(rf"(?:{_KEY})s?$", re.IGNORECASE)
_PASSWORD_FIELD = re.compile(rf"{_PASSWORD}$", re.IGNORECASE)
_FIELD_VALUE = re.compile(rf"{_SCHEME}({_OPAQUE})", re.ASCII | re.IGNORECASE)
_WORDS = re.compile(r"(?:[A-Z]?[a-z]++|[A-Z]++)(?:[_./-](?:[A-Z]?[a-z]++|[A-Z]++|\d{1,4}))*+")


def find_keys(text: str, field: str) -> Iterator[Span]:
    """`field` is the name under which the text stands in a JSON object."""
    if _PASSWORD_FIELD.search(field) and not text.endswith(" removed]"):
        yield 0, len(text)
    whole = _KEY_FIELD.search(field) and _FIELD_VALUE.fullmatch(text)
    if whole and not _WORDS.fullmatch(whole[1]):
        yield whole.span(1)
    if len(text) < 12:
        return
    yield from (found.span() for found in _PRIVATE_KEY.finditer(text))
    yield from (found.span() for found in _ISSUED.finditer(text))
    yield from (found.span(1) for found in _IN_URL.finditer(text))
    for found in _LABELLED.finditer(text):
        group = 1 if found[1] else 2
        # `YOUR_API_KEY_HERE` and "the password is required" hold no secret.
        if not _WORDS.fullmatch(found[group]):
            yield found.span(group)
