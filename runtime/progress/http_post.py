"""One bounded JSON POST. Retries are the monitor's job."""

import base64
import json
import ssl
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

# Under the 5 s for which the end of a run waits for its last update.
TIMEOUT_SECONDS = 4.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would drop the body and hand the token to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def is_web_address(url: str, schemes: tuple[str, ...] = ("http", "https")) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def post_json(
    url: str, body: dict[str, Any], token: str | None, ca_file: str | None, key: str | None = None
) -> None:
    """Call it through `call_privately`, since its errors can quote the URL.

    `key` is the same each time that one message is sent.
    """
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "stepwatch"}
    if key:
        headers["Idempotency-Key"] = key
    if token:
        headers["Authorization"] = f"Bearer {token}"
    elif login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    request = urllib.request.Request(
        parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers
    )
    trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file))
    opener = urllib.request.build_opener(_NoRedirects, trust)
    try:
        opener.open(request, timeout=TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as refusal:
        refusal.close()
        raise
