"""Rewrite the invalid JSON that the profiler writes as the JSON that it meant."""

import json
import re
from collections.abc import Iterator

import msgspec

MAX_DEPTH = 100
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

QUOTES = "repaired unescaped quotes"
BACKSLASHES = "repaired unescaped backslashes"
CONTROLS = "repaired raw control characters"
ENCODING = "replaced bytes that are not UTF-8"
BARE_WORDS = "read bare words such as N/A as null"
EMPTY_VALUES = "read empty values as null"
COMMAS = "repaired missing or extra commas"

_SPACE = re.compile(rb"[ \t\r\n]*")
_NUMBER = rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?"
_SCALAR = re.compile(rb'(?:%b|true|false|null)(?=\s*(?:[,\]}]|\Z)|\s+")' % _NUMBER)
_BARE_WORD = re.compile(rb'[^,\[\]{}"\n]+')
_QUOTE = re.compile(rb'"')
_ESCAPE_OR_QUOTE = re.compile(rb'\\.|"', re.DOTALL)
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_CONTROL = re.compile(r"[\x00-\x1f]")

# A quote ends a string only if what follows it fits the string's place.
_NOT_IN_A_STRING = rb'(?!\s*\d+")'  # No real value is a number that runs into a quote.
_KEY = rb'"(?:[^"\\\n]|\\.){0,200}"\s*:' + _NOT_IN_A_STRING
_CLOSERS = rb"(?:\s*[\]}]){1,%d}\s*(?:,\s*(?:[-\"{\[\]}\dtfn]|\Z)|\Z)" % MAX_DEPTH
_AFTER_KEY = re.compile(rb"\s*:")
_AFTER_MEMBER = re.compile(rb"(?:\s*,)+\s*%b|\s+%b|(?:\s*,)?(?=\s*\})%b" % (_KEY, _KEY, _CLOSERS))
_AFTER_ITEM = re.compile(
    rb'\s*,\s*(?:["\[{]|(?:%b|true|false|null|N/A)\s*[,\]])|(?:\s*,)?(?=\s*\])%b'
    % (_NUMBER, _CLOSERS)
)
_AFTER_EVENT_NAME = re.compile(rb'"(?=,\s*"pid":%b)|"ph":' % _NOT_IN_A_STRING)
_AFTER_VALID_STRING = re.compile(rb"\s*[,\]}]")
_STARTS_WITH_KEY = re.compile(_KEY)


class IncompleteError(Exception):
    """The text ends inside the value."""


class BeyondRepairError(Exception):
    """The text is not recognisable as JSON."""


class TooDeepError(Exception):
    """The value is nested more than MAX_DEPTH levels deep."""


def is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except DECODE_ERRORS:
        return False
    return True


class Repair:
    """One pass over a value. It keeps numbers as they are spelled, so no digit is lost."""

    def __init__(self, text: bytes, start: int = 0, end: int | None = None) -> None:
        self._text = text
        self._end = len(text) if end is None else end
        self.position = start
        self.repairs: set[str] = set()

    def value(self, depth: int = 0, follower: re.Pattern[bytes] = _AFTER_MEMBER) -> bytes:
        if depth > MAX_DEPTH:
            raise TooDeepError
        first = self._peek()
        if first == b"{":
            return b"{%b}" % b",".join(self.members(depth))
        if first == b"[":
            items = [self.value(depth + 1, _AFTER_ITEM) for _ in self._elements(b"]")]
            return b"[%b]" % b",".join(items)
        if first == b'"':
            return self._string(follower)
        if scalar := self._take(_SCALAR):
            return scalar
        if self._take(_BARE_WORD):
            self.repairs.add(BARE_WORDS)
            return b"null"
        raise BeyondRepairError

    def members(self, depth: int = 0) -> Iterator[bytes]:
        """Yield each `"key":value` of the object here, so a caller can keep those before a cut."""
        for _ in self._elements(b"}"):
            if self._peek() != b'"':
                raise BeyondRepairError
            key = self._string(_AFTER_KEY)
            if not self._take(_AFTER_KEY):
                raise BeyondRepairError
            if self._peek() in b",}" or self._sees(_STARTS_WITH_KEY, self.position):
                self.repairs.add(EMPTY_VALUES)
                yield key + b":null"
            else:
                value = self.value(depth + 1)
                self._peek()  # A number at the very end may have lost digits.
                yield key + b":" + value

    def _elements(self, closer: bytes) -> Iterator[None]:
        """Stop at each element of the array or object that opens here."""
        self._peek()
        self.position += 1
        commas_due = 0
        while True:
            commas = 0
            while (byte := self._peek()) == b",":
                self.position += 1
                commas += 1
            if commas != (0 if byte == closer else commas_due):
                self.repairs.add(COMMAS)
            if byte == closer:
                self.position += 1
                return
            yield
            commas_due = 1

    def _string(self, follower: re.Pattern[bytes]) -> bytes:
        start = self.position + 1
        tokens = _ESCAPE_OR_QUOTE.finditer(self._text, start, self._end)
        end = next((token.start() for token in tokens if token[0] == b'"'), None)
        if end is None or not self._sees(follower, end + 1):
            end = self._end_of_name(start) or self._true_end(start, end, follower)
        self.position = end + 1
        return json.dumps(self._content(self._text[start:end])).encode()

    def _end_of_name(self, start: int) -> int | None:
        """An event's name may hold anything, even JSON, but Kineto writes the pid next."""
        if not self._text.endswith(b'"name": "', 0, start):
            return None
        found = _AFTER_EVENT_NAME.search(self._text, start, self._end)
        return found.start() if found and found[0] == b'"' else None

    def _true_end(self, start: int, first: int | None, follower: re.Pattern[bytes]) -> int:
        """Find the closing quote of a string whose `first` unescaped quote seems not to end it."""
        for quote in _QUOTE.finditer(self._text, start, self._end):
            if not self._sees(follower, quote.end()):
                continue
            passed = self._text[start : quote.start()]
            # A string that ran on over a key would swallow a field, so the damage lies after it.
            if first is not None and re.search(rb'[,{]\s*"[^"]*"\s*:', passed[first - start :]):
                if self._sees(_AFTER_VALID_STRING, first + 1):
                    return first
                raise BeyondRepairError
            return quote.start()
        if first is not None and self._sees(_AFTER_VALID_STRING, first + 1):
            return first
        raise IncompleteError

    def _content(self, raw: bytes) -> str:
        text = raw.decode(errors="replace")
        if text.encode() != raw:
            self.repairs.add(ENCODING)
        if _CONTROL.search(text):
            self.repairs.add(CONTROLS)
        plain = _ESCAPE.sub("", text)
        if '"' in plain:
            self.repairs.add(QUOTES)
        if "\\" in plain:  # The writer escaped nothing, so even `\n` is literal, as in a path.
            self.repairs.add(BACKSLASHES)
            return text
        text = _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), text)
        # Join surrogate pairs, and replace the halves that have no partner.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _peek(self) -> bytes:
        self._take(_SPACE)
        if self.position >= self._end:
            raise IncompleteError
        return self._text[self.position : self.position + 1]

    def _sees(self, pattern: re.Pattern[bytes], position: int) -> bool:
        return pattern.match(self._text, position, self._end) is not None

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        match = pattern.match(self._text, self.position, self._end)
        if match is None:
            return b""
        self.position = match.end()
        return match[0]
