"""Keeps passwords and tokens out of what is logged and stored."""

import re

# A password may hold any character, also `@` and `/`. A number and a slash are a port instead.
_PASSWORD = re.compile(r"(://[^\s/:@]*):(?!\d+/)(?:(?!://)\S)*@")
_TOKEN_AS_USER = re.compile(r"(\bhttps?://)[^\s/@]+@")
_SIGNED_QUERY = re.compile(r"(://[^\s?]+)\?[\w.-]+=[^\s'\"]*")
_LITERAL_OR_COMMENT = re.compile(
    r"""\#[^\n]* | (?P<long>'{3}|"{3}) (?:\\.|.)*? (?:(?P=long)|\Z)
    | (?P<short>['"]) (?:\\.|[^\n])*? (?:(?P=short)|$)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


def without_credentials(text: str) -> str:
    """The text, with no password, token or signature in any URL that it holds."""
    if "://" not in text:
        return text
    return _SIGNED_QUERY.sub(r"\1", _TOKEN_AS_USER.sub(r"\1", _PASSWORD.sub(r"\1@", text)))


def url_without_credentials(url: str) -> str:
    """The same for a text that is one URL, whose password may also hold spaces."""
    return without_credentials(url.replace(" ", "\0")).replace("\0", " ")


def without_literals(source: str) -> str:
    """Python source, line for line, with every string masked and no comments."""

    def mask(found: re.Match[str]) -> str:
        return ('"..."' if found["long"] or found["short"] else "") + "\n" * found[0].count("\n")

    return _LITERAL_OR_COMMENT.sub(mask, source)
