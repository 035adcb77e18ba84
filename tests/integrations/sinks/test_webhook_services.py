"""The bodies that each service documents, and what a busy or absent server is sent."""

import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from stepwatch.formats.progress import Alert
from stepwatch.integrations.sinks import SinkError, WebhookSink
from stepwatch.runtime.progress import sink_worker
from stepwatch.runtime.progress.sink_worker import SinkWorker, finish
from tests.integrations.sinks.common import HALFWAY, SECRET, STALL
from tests.support.waiting import wait_until

ODD = "@everyone ``` [a](b) " + "é" * 5000
ALARMED = replace(HALFWAY, alerts=(replace(STALL, message=ODD),))
FAILED = replace(HALFWAY, state="failed")


def sink_at(https, path="/", **options):
    return WebhookSink(https.url + path, ca_file=https.ca_file, **options)


def test_discord_gets_content_within_its_limit_that_mentions_no_one(https):
    sink_at(https, "/api/webhooks/123/abc")(ALARMED)
    body = https.posts[0].body
    assert (body.keys(), body["allowed_mentions"]) == (
        {"content", "allowed_mentions"},
        {"parse": []},
    )
    assert body["content"].startswith("```\nstepwatch run-1: @everyone")
    assert body["content"].endswith("```\nrun-1-1")
    assert (body["content"].count("```"), len(body["content"]) <= 2000) == (2, True)


@pytest.mark.parametrize("before", ["", "/powerautomate/automations/direct"])
def test_a_teams_workflow_gets_an_adaptive_card(https, before):
    sink_at(https, f"{before}/workflows/1a/triggers/manual/paths/invoke?sig={SECRET}")(ALARMED)
    body = https.posts[0].body
    (attachment,) = body["attachments"]
    assert body["type"] == "message"
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    card = attachment["content"]
    assert card["type"] == "AdaptiveCard"
    assert card["body"][0]["inlines"][0]["text"].startswith(f"stepwatch run-1: {ODD[:50]}")


def test_pagerduty_gets_one_incident_for_a_stall_which_the_recovery_resolves(https):
    later = [Alert(kind, kind, 84, number=n) for n, kind in enumerate(("recovered", "memory"), 2)]
    sink = sink_at(https, "/v2/enqueue", token=SECRET)
    sink(replace(ALARMED, alerts=(*ALARMED.alerts, *later)))
    bodies = [post.body for post in https.posts]
    assert [(b["event_action"], b["dedup_key"], b["payload"]["severity"]) for b in bodies] == [
        ("trigger", "run-1-stall", "critical"),
        ("resolve", "run-1-stall", "info"),
        ("trigger", "run-1-3", "warning"),
    ]
    assert (bodies[0]["routing_key"], https.posts[0].authorization) == (SECRET, None)
    assert len(bodies[0]["payload"]["summary"].encode()) <= 1024
    assert bodies[0]["payload"]["source"] == "run-1"


def test_the_service_can_be_named_and_pagerduty_needs_its_key(https):
    sink_at(https, "/relay", service="discord")(ALARMED)
    assert "content" in https.posts[0].body
    with pytest.raises(ValueError, match="routing key"):
        sink_at(https, service="pagerduty")
    with pytest.raises(ValueError, match="'teams'"):
        sink_at(https, service="team")


@pytest.mark.parametrize(
    ("status", "header", "seconds"),
    [(429, "7", 7), (503, "date", 600), (429, "soon", 0), (502, None, 0), (401, "7", None)],
)
def test_a_failure_says_whether_and_when_to_try_again(https, status, header, seconds):
    https.status = status
    https.retry_after = formatdate(time.time() + 600, usegmt=True) if header == "date" else header
    with pytest.raises(SinkError) as caught:
        sink_at(https)(ALARMED)
    assert caught.value.retry_after == (seconds and pytest.approx(seconds, rel=0.1))


def test_not_even_the_last_update_comes_sooner_than_was_asked(https, monkeypatch):
    monkeypatch.setattr(sink_worker, "FINAL_WAIT_SECONDS", 60)
    https.status, https.retry_after = 429, "1"
    worker, began = SinkWorker(sink_at(https)), time.monotonic()
    worker.send(ALARMED)
    wait_until(lambda: https.refused)
    https.status = 200
    finish([worker], replace(ALARMED, state="failed"))
    assert time.monotonic() - began >= 1
    assert [post.body["id"] for post in https.refused + https.posts] == [
        "run-1-1",
        "run-1-1",
        "run-1-failed",
    ]


def test_the_last_update_is_tried_until_its_deadline(https, monkeypatch):
    monkeypatch.setattr(sink_worker, "_LONGEST_FINAL_RETRY_SECONDS", 0.01)
    https.status = 503
    worker = SinkWorker(sink_at(https))
    worker.send(FAILED, deadline := time.monotonic() + 60)
    wait_until(lambda: len(https.refused) > 5)
    https.status = 200
    worker.wait(deadline)
    assert [post.body["kind"] for post in https.posts] == ["failed"]
