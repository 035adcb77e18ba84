"""Alerts as JSON, for a chat or paging service."""

import os
from collections.abc import Collection
from typing import get_args

from ...common.arguments import one_of
from ...formats.progress import Alert, AlertKind, Progress
from ...runtime.progress.http_post import is_web_address, post_json
from ...runtime.progress.sink_errors import SinkError, call_privately
from ._secret import Secret, hide_argument
from ._webhook_bodies import BODIES, service_of

_URL_VARIABLE = "STEPWATCH_WEBHOOK_URL"
_TOKEN_VARIABLE = "STEPWATCH_WEBHOOK_TOKEN"
_DEFAULT_KINDS = (*get_args(AlertKind), "failed", "interrupted")
_BODY_REFUSED = (400, 413, 422)


class WebhookSink:
    """Posts each alert once, in order. `kinds` may also name the endings, such as "finished".

    Without a `url`, it is `$STEPWATCH_WEBHOOK_URL` and the token is `$STEPWATCH_WEBHOOK_TOKEN`.
    `service` is "slack", "discord", "teams" or "pagerduty". By default the URL tells.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        kinds: str | Collection[str] = _DEFAULT_KINDS,
        service: str | None = None,
    ) -> None:
        if url is None and not os.environ.get(_URL_VARIABLE):
            raise ValueError(f"WebhookSink needs a url, or ${_URL_VARIABLE}")
        self._url = hide_argument("url", url) or Secret(_URL_VARIABLE)
        if not is_web_address(self._url.reveal()):
            raise ValueError(
                "url must be an http:// or https:// URL (it is not quoted: it may be secret)"
            )
        self._token = hide_argument("token", token)
        if token is None and url is None and os.environ.get(_TOKEN_VARIABLE):
            self._token = Secret(_TOKEN_VARIABLE)
        service = service_of(self._url.reveal()) if service is None else service
        self._service = one_of("service", service, BODIES)
        if self._service == "pagerduty" and self._token is None:
            raise ValueError("PagerDuty needs the integration's routing key as the token")
        if ca_file is not None and not os.path.isfile(ca_file):
            raise ValueError(f"ca_file must be a file of certificates or None, not {ca_file!r}")
        self._ca_file = None if ca_file is None else os.path.abspath(ca_file)
        self._kinds = tuple(
            one_of("kinds", kind, (*_DEFAULT_KINDS, "finished"))
            for kind in (kinds if isinstance(kinds, list | tuple | set | frozenset) else [kinds])
        )
        self._handled: set[Alert] = set()

    def open(self) -> None:
        self._handled = set()

    def __call__(self, progress: Progress) -> None:
        self._handled &= set(progress.alerts)
        for alert in progress.alerts:
            if alert.kind in self._kinds and alert not in self._handled:
                self._post_alert(alert, progress)
        if progress.ended and progress.state in self._kinds:
            message = f"{progress.stage} {progress.state} at step {progress.train_step}"
            self._post(progress, progress.state, message)

    def __repr__(self) -> str:
        return f"WebhookSink(kinds={self._kinds!r})"

    def _post_alert(self, alert: Alert, progress: Progress) -> None:
        try:
            self._post(progress, alert.kind, alert.message, alert)
        except SinkError as error:
            if error.status in _BODY_REFUSED:  # Resending it would hold up every later alert.
                self._handled.add(alert)
            raise
        self._handled.add(alert)

    def _post(self, progress: Progress, kind: str, text: str, alert: Alert | None = None) -> None:
        key = f"{progress.run_id}-{alert.number if alert else kind}"
        fields = {
            "id": key,
            "kind": kind,
            "message": text,
            "train_step": (alert or progress).train_step,
            "ranks": alert.ranks if alert else (),
            "phase": alert.phase if alert else None,
            "run_id": progress.run_id,
            "state": progress.state,
            "percent": progress.percent,
            "eta_seconds": progress.eta_seconds,
        }
        token = self._token.reveal() if self._token else None
        body, url = BODIES[self._service](fields), self._url.reveal()
        if self._service == "pagerduty":
            body["routing_key"], token = token, None
        call_privately("the webhook", post_json, url, body, token, self._ca_file, key)
