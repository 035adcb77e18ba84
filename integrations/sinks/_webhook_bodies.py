"""An alert as the JSON body that each service documents. Its text is never read as markup."""

import html
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

Fields = dict[str, Any]

_DISCORD_CHARACTERS = 2000
_TEAMS_CHARACTERS = 2000  # Escaped as JSON, this stays within a message's 28 KB.
_PAGERDUTY_CHARACTERS = 1024
_OF_ONE_STALL = ("stall", "culprit", "recovered")
_SEVERITIES = {
    **dict.fromkeys(("stall", "culprit", "abort", "crash", "failed"), "critical"),
    **dict.fromkeys(("recovered", "finished"), "info"),
}
# By the path, which stays the same in every region and behind a relay.
_PATHS = {
    "discord": re.compile(r"/api(/v\d+)?/webhooks/\d+/[^/]+/?"),
    "teams": re.compile(r".*/workflows/[^/]+/triggers/[^/]+/paths/invoke/?"),
    "pagerduty": re.compile(r"/v2/enqueue/?"),
}


def service_of(url: str) -> str:
    path = urlsplit(url).path
    return next((name for name, shape in _PATHS.items() if shape.fullmatch(path)), "slack")


def _slack(fields: Fields) -> Fields:
    """Slack passes over the keys that it does not know, so this also serves one's own receiver."""
    return {"format": 1, "text": html.escape(_text(fields), quote=False), **fields}


def _discord(fields: Fields) -> Fields:
    opening, closing = "```\n", f"\n```\n{fields['id']}"
    text = _cut(_text(fields).replace("`", "'"), _DISCORD_CHARACTERS - len(opening + closing))
    return {"content": opening + text + closing, "allowed_mentions": {"parse": []}}


def _teams(fields: Fields) -> Fields:
    # Unlike a TextBlock, a TextRun is not Markdown.
    text = {"type": "TextRun", "text": _cut(_text(fields), _TEAMS_CHARACTERS)}
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [
            {"type": "RichTextBlock", "inlines": [text]},
            {"type": "TextBlock", "text": fields["id"], "isSubtle": True, "size": "Small"},
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None}
    return {"type": "message", "attachments": [{**attachment, "content": card}]}


def _pagerduty(fields: Fields) -> Fields:
    """A stall and its verdict are one incident, which the recovery resolves."""
    kind = fields["kind"]
    return {
        "event_action": "resolve" if kind == "recovered" else "trigger",
        "dedup_key": f"{fields['run_id']}-stall" if kind in _OF_ONE_STALL else fields["id"],
        "payload": {
            "summary": _cut(_text(fields), _PAGERDUTY_CHARACTERS),
            "source": fields["run_id"],
            "severity": _SEVERITIES.get(kind, "warning"),
            "class": kind,
            "custom_details": fields,
        },
    }


def _text(fields: Fields) -> str:
    return f"stepwatch {fields['run_id']}: {fields['message']}"


def _cut(text: str, most: int) -> str:
    """By bytes, which is on the safe side however a service counts its characters."""
    encoded = text.encode(errors="replace")
    return text if len(encoded) <= most else encoded[: most - 3].decode(errors="ignore") + "..."


BODIES: dict[str, Callable[[Fields], Fields]] = {
    "slack": _slack,
    "discord": _discord,
    "teams": _teams,
    "pagerduty": _pagerduty,
}
