"""Finds passwords: in URLs, in connection strings and settings, and after the word itself.

A password may hold any character, so where it ends depends on the syntax around it.
"""

import re
from collections.abc import Iterator

Span = tuple[int, int]

_NAME = r"pass(?:word|wd|phrase|wort)|pwd|(?<=[_.])(?:pass|pw)|(?<=db|pg)pass|sshpass"
_FIELD = re.compile(rf"(?:{_NAME})$", re.IGNORECASE)
_LABEL = re.compile(
    rf"(?=[ps])(?:(?P<sure>{_NAME})|secret(?:_?key)?|(?<![a-z])pass(?==))"
    r"(?:(?: is:? |[\"'\\*\]]{0,3} {0,16}(?:(?P<equals>=(?:==|>)?)|:))[ *]{0,16}|(?P<tag>>))"
    r"|(?P<option>--password +(?!-)|\blogin \S{1,128}\s{1,16}password +)",
    re.ASCII | re.IGNORECASE,
)
_ENCLOSED = re.compile(
    r"\{(?!\{)((?:[^}\n]|\}\}){0,512})\}(?![^\s;\"'\\<.,)])"  # ODBC
    r"|\"((?:\\.|\"\"|[^\"\\\n]){0,512})\"(?!\w)|'((?:\\.|''|[^'\\\n]){0,512})'(?!\w)"
    r"|\\\"([^\n]{0,512}?)\\\"|&quot;([^\n]{0,512}?)&quot;|`([^`\n]{0,512})`"
)
_NEXT_SETTING = r" ?[A-Za-z][\w .-]{0,40}="
# A quote ends the value only where it could close a string.
_BARE_END = re.compile(
    rf"\s|\Z|</|\\?[\"'`](?![^\s,;:.)\]}}>/])|;(?:{_NEXT_SETTING}|(?![^\s\"']))"
    r"|(?:&(?:amp;)?|,)[A-Za-z][\w.-]{0,40}="
)
_TO_SEMICOLON = re.compile(r"[^;=\n\"]{1,256}?(?=;(?! [a-z]+[ .])|\\?\"(?!\w))")
_TO_LINE_END = re.compile(r"(?:(?! [#-])[^;=\r\n]){1,256}?(?= *(?:[\r\n]|\Z| #))")
_TO_TAG = re.compile(r"(?!<[a-z]).{1,512}?(?=</)")
_SETTING = re.compile(r"[\w .]{1,40}= *")
_BEFORE_A_SETTING = re.compile(f";{_NEXT_SETTING}")
_VARIABLE = re.compile(r"[ \t-]*(?:export |set )?(?!PGPASS|MYSQL_PWD|SSHPASS)[A-Z0-9_]+ ?[=:] *")
_SETTINGS_LINE = re.compile(r"(?:[\w.]+|data source|user id|initial catalog)=", re.IGNORECASE)
_STAND_IN = re.compile(
    r"\[\w+ removed\].*|\$\{\w+\}|\$[A-Z_]+|\$\(.*|\$?\{\{.*|%\w+%|%(?:\(\w+\))?s|<[A-Za-z_ -]+>?"
    r"|\{[a-z_]*(?:pass|pw)[a-z_]*\}|[*?.x=]*|(?i:none|null|true|false|yes|no|your[a-z_-]*)"
    r"|(?:[a-z_]+\.)*(?:getenv|environ|get\w*|input)[(\[].*|(?:[a-z_]+\.)+(?:password|pwd)",
    re.DOTALL,
)
_DIRECTORY = re.compile(r"(?:/[\w.-]+)+/?|[A-Z]:\\.*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")

_USER = re.compile(
    r"://[^\s:/?#\[\"]{0,128}:(?!\d{1,5}[/?,;)\"'\]])"  # not a host and its port
    r"|(?i:jdbc:oracle:\w{3,4}:|\b(?:sqlplus|expdp|impdp|sqlldr) (?:-\w+ )?)\w{1,128}/"
)
_REST_OF_URL = re.compile(r"(?:(?!://|\"[,:}\]])\S){1,2048}")
_CLEARLY_A_HOST = re.compile(
    r"@(?:(?:[\w-]+(?:\.[\w-]+)+|localhost|[\w-]+:\d+)(?::\d+)?[/?,;]|[\w-]+/[\w-]*\?\w+=)"
)
_ELSEWHERE = re.compile(
    r"(?<![\w.-])[\w.-]{1,64}:(?!//)(\S{1,256})@(?:tcp|unix)\("  # MySQL in Go
    r"|^[\w.*-]{1,255}:(?:[56]43\d|\*):[\w*-]{1,63}:[\w*.@-]{1,63}:(\S{1,256})"  # .pgpass
    r"|\bcurl [^\n]{0,256}?(?<= )(?:-u|--user) ?[\"']?[^\s:]{1,128}:([^\s\"']{1,256})"
    r"|\b(?:mysql|mariadb)\w{0,8} [^\n]{0,256}?(?<= )-p[\"']?([^\s\"']{1,256})",
    re.MULTILINE,
)


def find_passwords(text: str, field: str) -> Iterator[Span]:
    """`field` is the name under which the text stands in a JSON object."""
    if (name := _FIELD.search(field)) and not (
        text.endswith(" removed]") or _is_directory(name[0], text)
    ):
        yield 0, len(text)
    text = text.replace("\t\t\t", "%20")  # as it was written: an escaped space ends no password
    spans = list(_labelled(text))
    if "@" in text:
        spans += _in_urls(text)
    if any(
        sign in text for sign in ("@tcp(", "@unix(", ":543", ":643", ":*:", " -u", " -p", "--u")
    ):
        spans += (found.span(found.lastindex or 0) for found in _ELSEWHERE.finditer(text))
    for start, end in spans:
        if not (_STAND_IN.fullmatch(text, start, end) or text.startswith("[api_key r", start)):
            yield start, end


def is_words(text: str) -> bool:
    """`YOUR_API_KEY_HERE` and "the password is required" hold no secret."""
    first, *others = re.split("[_./-]", text)
    return bool(_WORD.fullmatch(first)) and all(
        _WORD.fullmatch(word) or (word.isdigit() and len(word) <= 4) for word in others
    )


def _is_directory(name: str, value: str) -> bool:
    return name.lower() == "pwd" and bool(_DIRECTORY.fullmatch(value))


def _in_urls(text: str) -> Iterator[Span]:
    """People leave `@` and `/` unescaped, so a password runs to the last `@` that it could."""
    position = 0
    while user := _USER.search(text, position):
        position = user.end()
        if rest := _REST_OF_URL.match(text, position):
            host = _CLEARLY_A_HOST.search(text, *rest.span())
            end = host.start() if host else text.rfind("@", *rest.span())
            if end > position:
                yield position, end
            position = max(position, end)


def _labelled(text: str) -> Iterator[Span]:
    position = 0
    while label := _LABEL.search(text, position):
        position = start = label.end()
        if label["tag"]:
            if label["sure"] and (content := _TO_TAG.match(text, start)):
                position = content.end()
                yield content.span()
        elif enclosed := _ENCLOSED.match(text, start):
            span = enclosed.span(enclosed.lastindex or 0)
            if text[start] == "{" and not label["equals"]:
                continue  # an object, such as a schema's
            position = enclosed.end()
            stated = label["sure"] and " is" not in label[0]
            if _STAND_IN.fullmatch(enclosed[0]):
                continue
            if stated or label["option"] or not is_words(text[slice(*span)].replace(" ", "-")):
                yield span
        else:
            position, is_password = _bare(text, label)
            if is_password:
                yield start, position


def _bare(text: str, label: re.Match[str]) -> tuple[int, bool]:
    """Where a value without quotes ends, and whether it is a password."""
    start = label.end()
    stop = _BARE_END.search(text, start)
    end = stop.start() if stop else start
    if end == start:
        return end, False
    line = text[max(0, start - 300) : start].rpartition("\n")[2]
    if label["equals"] and label["sure"]:
        before, _, own = line.rpartition(";")
        follows = "=" in before and _SETTING.fullmatch(own)
        spaced = _TO_SEMICOLON.match(text, start)
        if spaced and (follows or _BEFORE_A_SETTING.match(text, spaced.end())):
            return max(end, start + len(spaced[0].rstrip())), True
        if follows and _SETTINGS_LINE.match(line) and (rest := _TO_LINE_END.match(text, start)):
            return max(end, rest.end()), True
        if not follows and _is_directory(label["sure"], text[start:end]):
            return end, False
    if _VARIABLE.fullmatch(line):
        rest = _TO_LINE_END.match(text, start) if label["equals"] else None
        return max(end, rest.end() if rest else end), True
    value = text[start:end]
    if not text[end : end + 1].strip():  # the sentence's own punctuation
        value = value.rstrip(".,)") or value
    assigned = label["option"] or (label["sure"] and label["equals"] and " " not in label[0])
    unusual = len(value) > 5 and value[0] not in "[{" and not is_words(value)
    return start + len(value), bool(assigned or (unusual and (label["sure"] or label["equals"])))
