"""Finds personal data and secrets in one text.

Randomness alone is no sign. It would take every hash and UUID for a key. No pattern repeats a
group possessively: Python before 3.11.5 matches that wrongly.

Every pattern is bounded, or cannot start again inside what it has read, so time is linear.

A password may hold any character, so where it ends depends on the syntax around it.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property

import phonenumbers
from phonenumbers import NumberParseException, PhoneNumber, PhoneNumberFormat
from stdnum import iban, luhn

from dd_harness.domain.profile import Policy

Span = tuple[int, int]

STRETCH = 2**15


class _Scanner:
    """A pattern that is searched for in whole texts, and matches no empty one.

    No other thread runs during a search, so a long text is searched a stretch at a time. Only
    the places where a match may begin are limited, so the matches are the same.
    """

    def __init__(self, pattern: str, flags: int = 0) -> None:
        self._pattern = re.compile(pattern, flags)

    @cached_property
    def _up_to_a_match(self) -> re.Pattern[str]:
        skip = rf"(?s:.{{0,{STRETCH - 1}}}?)"
        return re.compile(rf"{skip}(?={self._pattern.pattern})", self._pattern.flags)

    def search(self, text: str, position: int = 0) -> re.Match[str] | None:
        while len(text) - position > STRETCH:
            if skipped := self._up_to_a_match.match(text, position):
                return self._pattern.match(text, skipped.end())
            position += STRETCH
        return self._pattern.search(text, position)

    def finditer(self, text: str) -> Iterator[re.Match[str]]:
        position = 0
        while found := self.search(text, position):
            position = found.end()
            yield found


_NAME = r"pass(?:word|wd|phrase|wort)|pwd|(?<=[_.])(?:pass|pw)|(?<=db|pg)pass|sshpass"
_PASSWORD_FIELD = re.compile(rf"(?:{_NAME})$", re.IGNORECASE)
_PASSWORD_LABEL = _Scanner(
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
_UNBROKEN_TO_SEMICOLON = re.compile(r"[^\s;\"]{1,256}(?=;)")
_TO_LINE_END = re.compile(r"(?:(?! [#-])[^;=\r\n]){1,256}?(?= *(?:[\r\n]|\Z| #))")
_TO_TAG = re.compile(r"(?!<[a-z]).{1,512}?(?=</)")
_SETTING = re.compile(r"[\w .]{1,40}= *")
_BEFORE_A_SETTING = re.compile(f";{_NEXT_SETTING}")
_VARIABLE = re.compile(r"[ \t-]*(?:export |set )?(?!PGPASS|MYSQL_PWD|SSHPASS)[A-Z0-9_]+ ?[=:] *")
_SETTINGS_LINE = re.compile(r"(?:[\w.]+|data source|user id|initial catalog)=", re.IGNORECASE)
_STAND_IN = re.compile(
    r"\[\w+ removed\].*|\$\{\w+\}|\$[A-Z_]+|\$\(.*|\$?\{\{.*|%\w+%|%(?:\(\w+\))?s|<[A-Za-z_ -]+>?"
    r"|\{[a-z_]*(?:pass|pw)[a-z_]*\}|[*?.x=]*|(?i:none|null|true|false|yes|no)"
    r"|(?i:your(?:(?:[_-]|db|pass|pw|secret|strong)[a-z_-]*)?)"
    r"|(?:[a-z_]+\.)*(?:getenv|environ|get\w*|input)[(\[].*|(?:[a-z_]+\.)+(?:password|pwd)",
    re.DOTALL,
)
_DIRECTORY = re.compile(r"(?:/[\w.-]+)+/?|[A-Z]:\\.*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")

_USER = _Scanner(
    r"://[^\s:/?#\[\"]{0,128}:"
    r"|(?i:jdbc:oracle:\w{3,4}:|\b(?:sqlplus|expdp|impdp|sqlldr) (?:-\w+ )?)\w{1,128}/"
)
_PORT = re.compile(r"\d{1,5}[/?,;)\"'\]]")
_DATABASE = re.compile(
    r"(?:postgres(?:ql)?|mysql|mariadb|mssql|oracle|mongodb|rediss?|amqps?)(?:\+\w+)?\Z", re.I
)
"""Schemes with no `@` in their paths."""
_PARAMETER = re.compile(r"[?&;]\w+=")
_REST_OF_URL = re.compile(r"(?:(?!://|\"[,:}\]])\S){1,2048}")
_CLEARLY_A_HOST = re.compile(
    r"@(?:(?:[\w-]+(?:\.[\w-]+)+|localhost|[\w-]+:\d+)(?::\d+)?[/?,;]|[\w-]+/[\w-]*\?\w+=)"
)
_ELSEWHERE = _Scanner(
    r"(?<![\w.-])[\w.-]{1,64}:(?!//)(\S{1,256})@(?:tcp|unix)\("  # MySQL in Go
    r"|^[\w.*-]{1,255}:(?:[56]43\d|\*):[\w*-]{1,63}:[\w*.@-]{1,63}:(\S{1,256})"  # .pgpass
    r"|\bcurl [^\n]{0,256}?(?<= )(?:-u|--user) ?[\"']?[^\s:]{1,128}:([^\s\"']{1,256})"
    r"|\b(?:(?:sqlcmd|bcp) [^\n]{0,256}?(?<= )-P|redis-cli [^\n]{0,256}?(?<= )-a|sshpass -p)"
    r" ?(?:\"([^\"\n]{1,256})\"|'([^'\n]{1,256})'|([^\s\"']{1,256}))"
    r"|\b(?:mysql|mariadb)\w{0,8} [^\n]{0,256}?(?<= )-p[\"']?([^\s\"']{1,256})",
    re.MULTILINE,
)
_SIGNS_ELSEWHERE = ("@tcp(", "@unix(", ":543", ":643", ":*:", " -u", "--u", " -p", " -P", " -a")
"""A text with none of these is spared the search."""


def find_passwords(text: str, field: str) -> Iterator[Span]:
    """`field` is the name under which the text stands in a JSON object."""
    if (name := _PASSWORD_FIELD.search(field)) and not (
        text.endswith(" removed]") or _is_directory(name[0], text)
    ):
        yield 0, len(text)
    text = text.replace("\t\t\t", "%20")  # as it was written: an escaped space ends no password
    spans = list(_labelled(text))
    if "@" in text:
        spans += _in_urls(text)
    if any(sign in text for sign in _SIGNS_ELSEWHERE):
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
        is_database = _DATABASE.search(text, max(0, user.start() - 40), user.start())
        is_port = user[0].startswith(":") and _PORT.match(text, position)
        if (is_database or not is_port) and (rest := _REST_OF_URL.match(text, position)):
            if is_database:
                first = position if is_port else max(position, text.find("@", *rest.span()))
                parameter = _PARAMETER.search(text, first, rest.end())
                end = text.rfind("@", position, parameter.start() if parameter else rest.end())
            else:
                host = _CLEARLY_A_HOST.search(text, *rest.span())
                end = host.start() if host else text.rfind("@", *rest.span())
            if end > position:
                yield position, end
            position = max(position, end)


def _labelled(text: str) -> Iterator[Span]:
    position = 0
    while label := _PASSWORD_LABEL.search(text, position):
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
        closed = _UNBROKEN_TO_SEMICOLON.match(text, start)
        if closed and not re.search(r"[?&,]\w*=\Z", own):  # not a query or a list with commas
            end = max(end, closed.end())
        spaced = _TO_SEMICOLON.match(text, start)
        if spaced and (follows or _BEFORE_A_SETTING.match(text, spaced.end())):
            return max(end, start + len(spaced[0].rstrip())), True
        if follows and _SETTINGS_LINE.match(line) and (rest := _TO_LINE_END.match(text, start)):
            return max(end, rest.end()), True
        in_a_shell = not follows and (label["sure"] == "PWD" or not closed)
        if in_a_shell and _is_directory(label["sure"], text[start:end]):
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
_ISSUED = _Scanner(rf"(?<![\w-])(?:{'|'.join(_FORMS)})", re.ASCII)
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
_LABELLED_SECRET = _Scanner(
    rf"(?=[abpstx])(?:{_KEY})(?: is\b)?[\s\"'`\\:=>*]{{1,8}}{_SCHEME}({_OPAQUE})",
    re.ASCII | re.IGNORECASE,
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
    yield from (
        found.span(1) for found in _LABELLED_SECRET.finditer(text) if not is_words(found[1])
    )


MAX_LOOK_UPS = 5000
"""For one document, as each is slow. After them, whatever has the shape counts as a number."""
TRUNK_REGIONS = ("GB", "DE", "FR", "NL", "IT", "CH", "BE", "SE", "IE", "AU", "JP", "IN", "ZA")
"""Whose national numbers, which begin with 0, are known by their grouping alone."""

_CANDIDATE = _Scanner(
    r"(?=[(+\d])(?<![A-Za-z\d+])(?<!\d[.-])"
    r"(?:\(?\+{1,3} ?|\()?\d(?:(?:\) ?\(?|\)-| ?\(| [/-] |[ ./-])?\d){6,24}",
    re.ASCII,
)
_AFTER_A_FIGURE = re.compile(r" (?=\(\d|\d{3}[.-]\d{3}[.-]|0[1-9]\d)")
_GROUP = re.compile(r"\d+", re.ASCII)
_GOES_ON = re.compile(r"[A-Za-wyzX\d]|x(?!\d)|:\d\d", re.ASCII)
_LABEL = (
    r"(?:(?<![a-z])(?:t[eé]l[eé]?(?:ph|f)[oó]+n\w{0,7}|t[eé]l|tlf|fax|(?:cell)?phones?|mobile?"
    r"|m[oó]vil|handy|cell(?=:|$)|whatsapp|sms|hotline|landline"
    r"|(?:dial|call|ring)(?:ed)?(?![_-][\w-]*$|[_ -]ids?\b)"  # `call_5820193` is an id
    r"|(?:reach|text|contact) (?:me|us|her|him|them))(?![a-z]| removed\])"
    r"|電話|电话|手机|전화|тел\b)"
)
_PHONE_LABEL = re.compile(rf"{_LABEL}[^\d\n]{{0,24}}$", re.IGNORECASE)
_FIELD = re.compile(rf"{_LABEL}|(?-i:Phone|Fax|Mobile)|(?:phone|mobile|fax)n", re.IGNORECASE)
_NORTH_AMERICAN = re.compile(r"(?:1[ .-]?)?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}([.-])\d{3}\1)\d{4}")
_OTHER_NUMBER = re.compile(
    r"\d{4}([./-])\d\d?\1\d\d?(?: \d\d?)?"  # dates, perhaps with the hour
    r"|\d\d?([./-])\d\d?\2(?:\d\d|\d{4})(?: \d\d?)?"
    r"|(?:19|20)\d\d(?: ?[/-] ?(?:19|20)\d\d|[01]\d[0-3]\d)"
    r"|\+?\d{1,3}\.\d+(?: .*)?|\d+\.\d{1,2}"  # coordinates and amounts
    r"|\d{1,3}(?:\.\d{1,3}){3}"  # IP addresses and versions
)
_WITH_A_DOT = re.compile(r"\+\d{1,3}\.\d{9,11}")
"""As registrars write numbers, and as a coordinate may look."""


class Phones:
    """For one document."""

    def __init__(self, regions: tuple[str, ...]) -> None:
        self._regions = regions
        self._known: dict[str, bool] = {}

    def find(self, text: str, field: str) -> Iterator[Span]:
        position = 0
        while found := _CANDIDATE.search(text, position):
            start = found.start()
            labelled = bool(_PHONE_LABEL.search(text, max(0, start - 40), start))
            end = self._end(text, found, labelled or (start < 12 and bool(_FIELD.search(field))))
            if end:
                # A bracket that does not close within the number belongs to the sentence.
                yield start + (text.count("(", start, end) > text.count(")", start, end)), end
            later = _AFTER_A_FIGURE.search(text, start, found.end())
            position = end or (later.end() if later else found.end())

    def _end(self, text: str, found: re.Match[str], labelled: bool) -> int | None:
        """Where the longest phone number ends that begins the match. Other figures may follow."""
        start = found.start()
        if not (
            labelled or self._regions or found[0][0] in "+(0" or _NORTH_AMERICAN.match(found[0])
        ):
            return None
        ends, digits = [], 0
        for group in _GROUP.finditer(text, start, found.end()):
            digits += len(group[0])
            end = group.end()
            whole = end == found.end() and not _GOES_ON.match(text, end)
            if 7 <= digits <= 17 and (whole or text[end : end + 1] == " "):
                ends.append(end)
        for end in reversed(ends):
            if self._is_phone(text[start:end], labelled):
                return end
        return None

    def _is_phone(self, written: str, labelled: bool) -> bool:
        if ")" not in written:
            written = written.lstrip("(")
        if _OTHER_NUMBER.fullmatch(written) and not (labelled and _WITH_A_DOT.fullmatch(written)):
            return False
        if labelled:
            return sum(map(str.isdigit, written)) <= 15
        if written not in self._known and len(self._known) < MAX_LOOK_UPS:
            self._known[written] = _in_a_plan(written, self._regions)
        return self._known.get(written, True)


def _in_a_plan(written: str, regions: tuple[str, ...]) -> bool:
    groups = _GROUP.findall(written)
    digits = "".join(groups)
    if "+" in written:
        # A number in groups needs only a possible length: new ranges open every month.
        return bool(_number("+" + written.rpartition("+")[2], None, valid=len(groups) < 3))
    if _NORTH_AMERICAN.fullmatch(written) and _number(digits, "US"):
        return True
    if digits.startswith("00") and groups[1:]:
        return bool(_number("+" + digits[2:], None))
    if any("".join(_national(digits, region)) == digits for region in regions):
        return True
    if not (digits[0] == "0" and groups[1:] and 9 <= len(digits) <= 12):
        return False
    return any(_national(digits, region)[:1] == groups[:1] for region in TRUNK_REGIONS)


def _number(written: str, region: str | None, valid: bool = True) -> PhoneNumber | None:
    try:
        number = phonenumbers.parse(written, region)
    except NumberParseException:
        return None
    check = phonenumbers.is_valid_number if valid else phonenumbers.is_possible_number
    return number if check(number) else None


def _national(digits: str, region: str) -> list[str]:
    """The groups in which the region writes the number; none if it has no such number."""
    number = _number(digits, region)
    written = phonenumbers.format_number(number, PhoneNumberFormat.NATIONAL) if number else ""
    return _GROUP.findall(written)


Hit = tuple[int, int, str]
"""Start, end and kind."""

# Not \w: in scripts without spaces that would take the whole sentence for the address.
_LETTER = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f\u1e00-\u1eff"
_AT = _Scanner(
    rf"(?:@|%40| ?[\[(]at[\])] ?)((?:[{_LETTER}0-9-]{{1,63}}+(?:\.| ?[\[(]dot[\])] ?)){{1,8}}"
    rf"(xn--[a-z0-9]{{2,59}}|[{_LETTER}]{{2,24}}+))"
)
_MAILBOX_BACKWARDS = re.compile(rf"[{_LETTER}0-9._+'-]*[{_LETTER}0-9_]")
_FILE_ENDINGS = frozenset({"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "json", "tgz"})

_IDENTIFIERS = _Scanner(
    r"10\.\d{4,9}/[^\s\"',|]+"  # DOI
    r"|(?<![\d-])000[09]([ -])\d{4}\1\d{4}\1\d{3}[\dX]"  # ORCID iD, ISNI
    r"|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"  # UUID
    r"|(?i:is[bs]n)(?:-1[03])?[: ]{0,3}[\d -]{7,16}[\dX]"
    r"|(?<![\d+-])(?<![\d)] )(?:97[89]-)?(?=[\d-]{11}-[\dX](?![\d-]))\d+-\d+-\d+-[\dX]",  # ISBN
    re.ASCII,
)
_FIGURES = _Scanner(r"\d(?:[ ()./-]{0,3}\d){6}", re.ASCII)
_IBAN = _Scanner(r"(?<![A-Za-z0-9])[A-Za-z]{2}\d\d(?=(?:[ -]?[A-Za-z0-9]){11})", re.ASCII)
_ACCOUNT = re.compile(r"(?:[ -]?[A-Za-z0-9]){11,30}")
_CARD = _Scanner(
    r"(?=[2-6])(?<![A-Za-z\d])(?<!\d[.-])"
    r"(?:\d{13,19}|\d{4}([ .-])(?:\d{6}\1\d{4,5}|\d{4}\1\d{4}\1\d{1,4}(?:\1\d{3}(?!\d))?))"
    r"(?![A-Za-z\d]|[.-]\d)",
    re.ASCII,
)
_NETWORKS = re.compile(
    r"4\d{12}(?:\d{3}){0,2}"  # Visa
    r"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Mastercard
    r"|3[47]\d{13}"  # American Express
    r"|3(?:0[0-59]|[689]\d)\d{11}(?:\d\d)?"  # Diners Club
    r"|(?:35\d\d|220[0-4]|6\d{3}|5[06-8]\d\d)\d{12,15}"  # JCB, Mir, Discover, UnionPay, Maestro
)
_COLUMN = re.compile(r"(?<!\d)\d{4} $")
_UNICODE_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
_ESCAPES = {r"\n": "\n\n", r"\r": "\n\n", r"\t": "\t\t", "%20": "\t\t\t", "%2B": "+++"}
_ESCAPES |= {"%3D": "===", "%3A": ":::"}


class Finder:
    """For one document."""

    def __init__(self, policy: Policy) -> None:
        self._kinds = policy.actions
        self._phones = Phones(policy.phone_regions)

    def find(self, text: str, field: str = "") -> list[Hit]:
        """What the policy does not allow, in order. `field` is the text's name in its object."""
        text, hits = _plain(text), list[Hit]()

        def take(kind: str, spans: Iterator[Span]) -> str:
            taken = _apart(spans)
            if kind in self._kinds:
                hits.extend((start, end, kind) for start, end in taken)
            return _blanked(text, taken)

        if "api_key" in self._kinds:
            text = take("api_key", find_keys(text, field))
        if "email" in self._kinds:
            text = take("email", _emails(text))
        # An identifier or an allowed number is blanked too, so that no part of it is taken for
        # a number of a later kind.
        if _FIGURES.search(text):
            text = take("identifier", (found.span() for found in _IDENTIFIERS.finditer(text)))
        text = take("iban", _ibans(text))
        if _FIGURES.search(text):
            text = take("card", _cards(text))
            if "phone" in self._kinds:
                take("phone", self._phones.find(text, field))
        return sorted(hits)


def is_card(digits: str) -> bool:
    return bool(_NETWORKS.fullmatch(digits) and luhn.is_valid(digits))


def _emails(text: str) -> Iterator[Span]:
    done = 0
    for found in _AT.finditer(text):
        at = found.start()
        mailbox = _MAILBOX_BACKWARDS.match(text[max(done, at - 64) : at][::-1])
        if mailbox and found[2].lower() not in _FILE_ENDINGS and mailbox[0] != "tig":  # git@host
            done = found.end()
            yield at - mailbox.end(), done


def _ibans(text: str) -> Iterator[Span]:
    for found in _IBAN.finditer(text):
        length = _iban_length(found[0][:2].upper())
        if not (length and (rest := _ACCOUNT.match(text, found.end()))):
            continue
        places = [i for i in range(*rest.span()) if text[i] not in " -"][: length - 4]
        end = places[-1] + 1
        if len(places) < length - 4 or (end < rest.end() and text[end] not in " -"):
            continue
        if iban.is_valid(text[found.start() : end], check_country=False):
            yield found.start(), end


@cache
def _iban_length(country: str) -> int:
    """From the registry's layout, such as `4!a6!n8!n`. 0 for a country that has no IBAN."""
    from stdnum import numdb

    layout = numdb.get("iban").info(country)[0][1].get("bban", "")
    return 4 + sum(map(int, re.findall(r"\d+", layout))) if layout else 0


def _cards(text: str) -> Iterator[Span]:
    done = position = 0
    while found := _CARD.search(text, position):
        start, position = found.span()
        separator = found[1] or " "
        # The middle of a row of four-digit measurements passes Luhn one time in ten.
        if (
            found[1] == " "
            and _COLUMN.search(text, max(done, start - 6), start)
            and start > done + 1
        ):
            continue
        groups = found[0].split(separator)
        # A fifth group is more often the security code than the end of the number.
        for taken in (groups[:4], groups):
            if is_card("".join(taken)):
                done = position = start + len(separator.join(taken))
                yield start, done
                break


def _apart(spans: Iterator[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _blanked(text: str, spans: list[Span]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        pieces += [text[done:start], "\0" * (end - start)]
        done = end
    return "".join([*pieces, text[done:]]) if spans else text


def _plain(text: str) -> str:
    """The text with ASCII for its wide forms, digits, spaces, dashes and escapes. Nothing moves."""
    if "\\u" in text:
        text = _UNICODE_ESCAPE.sub(_spelt_out, text)
    if not text.isascii():
        text = text.translate(_ascii_forms())
    if "\\" in text or "%" in text:
        for escape, stand_in in _ESCAPES.items():
            text = text.replace(escape, stand_in)
    return text


def _spelt_out(escape: re.Match[str]) -> str:
    """JSON in a string, such as a tool's arguments, often has these for all that is not ASCII."""
    character = chr(int(escape[1], 16))
    return (character if character.isalpha() else "\n") * len(escape[0])


@cache
def _ascii_forms() -> dict[int, str]:
    forms = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
    forms |= dict.fromkeys((*range(0x2010, 0x2016), 0x2212), "-")
    forms |= dict.fromkeys((0xA0, *range(0x2000, 0x200B), 0x202F, 0x3000), " ")
    forms[0x2019] = "'"
    for code in range(0x80, 0xFF00):
        if chr(code).isdecimal():
            forms[code] = str(unicodedata.decimal(chr(code)))
    return forms
