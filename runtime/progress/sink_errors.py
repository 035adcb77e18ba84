"""Failures of a sink, told without the client's own text, which may quote a URL or a token."""

import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime

_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_LONGEST_WAIT_SECONDS = 3600.0


class SinkError(Exception):
    """A sink could not deliver. `status` is the HTTP status, if the target answered.

    `retry_after` is given where the failure may pass: the seconds to wait first, or 0.
    """

    def __init__(
        self, message: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


def call_privately(target: str, call: Callable[..., object], *arguments: object) -> None:
    """Run `call`, and turn what it raises into a SinkError that is safe to log."""
    try:
        call(*arguments)
    except SinkError:
        raise
    except Exception as error:  # noqa: BLE001
        causes = list(_causes(error))
        status = next(filter(None, map(_status, causes)), None)
        reason = next(filter(None, map(_reason, causes)), type(error).__name__)
        is_away = any(isinstance(cause, ConnectionError | TimeoutError) for cause in causes)
        may_pass = status in _PASSING_STATUSES or (is_away and not status)
        retry_after = max(map(_retry_after, causes)) if may_pass else None
    else:
        return
    # Raised out here, so that the client's error is not chained to ours.
    raise SinkError(f"{target}: {f'HTTP {status}' if status else reason}", status, retry_after)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def _retry_after(error: BaseException) -> float:
    """The header holds seconds or a date."""
    headers = getattr(getattr(error, "response", error), "headers", None)
    asked = str(headers.get("Retry-After", "")).strip() if headers else ""
    with suppress(ValueError, OverflowError):
        is_seconds = asked.replace(".", "", 1).isdigit()
        wait = (
            float(asked) if is_seconds else parsedate_to_datetime(asked).timestamp() - time.time()
        )
        return min(max(wait, 0.0), _LONGEST_WAIT_SECONDS)
    return 0.0


def _reason(error: BaseException) -> str | None:
    if isinstance(error, ssl.SSLError):
        return f"TLS error {getattr(error, 'reason', '')}"
    if isinstance(error, socket.gaierror):
        return "its host name does not resolve"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    mlflow_code = getattr(error, "error_code", None)
    return mlflow_code if isinstance(mlflow_code, str) and mlflow_code != "INTERNAL_ERROR" else None
