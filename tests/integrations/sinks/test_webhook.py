import base64
import os
import pickle
from dataclasses import replace

import pytest

from stepwatch.integrations.sinks import WebhookSink
from stepwatch.runtime.progress import http_post
from tests.integrations.sinks.common import (
    HALFWAY,
    SECRET,
    STALL,
    STRAGGLER,
    deliver_in_spawned_process,
    failure_of,
    run_example,
)
from tests.support.ranks import free_port

ALARMED = replace(HALFWAY, state="stalled", alerts=(STALL, STRAGGLER))


@pytest.fixture
def sink(https):
    return WebhookSink(f"{https.url}/hooks/{SECRET}", token=SECRET, ca_file=https.ca_file)


def kinds(https):
    return [post.body["kind"] for post in https.posts]


def test_posts_each_alert_once_and_no_mere_progress(https, sink):
    for progress in (HALFWAY, replace(HALFWAY, alerts=(STALL,)), ALARMED, ALARMED):
        sink(progress)
    assert kinds(https) == ["stall", "straggler"]
    assert https.posts[1] == (
        f"/hooks/{SECRET}",
        f"Bearer {SECRET}",
        {
            "format": 1,
            "text": "stepwatch run-1: STRAGGLER: rank 3, backward",
            "id": "run-1-2",
            "kind": "straggler",
            "message": "STRAGGLER: rank 3, backward",
            "train_step": 90,
            "ranks": [3],
            "phase": "backward",
            "run_id": "run-1",
            "state": "stalled",
            "percent": 42.9,
            "eta_seconds": 161.4,
        },
    )
    sink.open()
    sink(ALARMED)
    assert len(https.posts) == 4


def test_kinds_choose_alerts_and_endings(https, sink):
    sink(replace(HALFWAY, state="finished"))
    sink(replace(HALFWAY, state="failed"))
    chosen = WebhookSink(https.url, ca_file=https.ca_file, kinds=["straggler", "finished"])
    chosen(replace(ALARMED, state="finished"))
    assert kinds(https) == ["failed", "straggler", "finished"]


def test_a_message_is_no_chat_markup(https, sink):
    sink(replace(HALFWAY, alerts=(replace(STALL, message="in <!channel>"),)))
    body = https.posts[0].body
    assert (body["text"], body["message"]) == (
        "stepwatch run-1: in &lt;!channel&gt;",
        "in <!channel>",
    )


@pytest.mark.parametrize("status", [302, 401, 429, 503])
def test_alerts_missed_in_an_outage_follow_it(https, sink, status):
    https.status = status
    assert failure_of(sink, ALARMED) == f"the webhook: HTTP {status}"
    https.status = 200
    sink(ALARMED)
    assert kinds(https) == ["stall", "straggler"]


def test_an_alert_that_the_server_rejects_holds_up_no_other(https, sink):
    https.status = 400
    failure_of(sink, ALARMED)
    https.status = 200
    sink(ALARMED)
    assert kinds(https) == ["straggler"]


def test_a_silent_or_absent_server_is_given_up_on(https, sink, monkeypatch):
    absent = WebhookSink(f"https://me:{SECRET}@127.0.0.1:{free_port()}/{SECRET}")
    assert failure_of(absent, ALARMED) == "the webhook: Connection refused"
    monkeypatch.setattr(http_post, "TIMEOUT_SECONDS", 0.2)
    https.may_answer.clear()
    assert failure_of(sink, ALARMED) == "the webhook: no answer in time"


def test_a_login_in_the_url_is_sent_as_basic_authorization(https):
    WebhookSink(https.url.replace("//", "//me:p%40ss@"), ca_file=https.ca_file)(ALARMED)
    assert https.posts[0].authorization == "Basic " + base64.b64encode(b"me:p@ss").decode()


def test_the_environments_token_goes_only_to_the_environments_url(https, monkeypatch):
    monkeypatch.setenv("STEPWATCH_WEBHOOK_URL", f"{https.url}/platform")
    monkeypatch.setenv("STEPWATCH_WEBHOOK_TOKEN", SECRET)
    for url in (None, f"{https.url}/mine"):
        WebhookSink(url, ca_file=https.ca_file, kinds="stall")(ALARMED)
    assert [post[:2] for post in https.posts] == [
        ("/platform", f"Bearer {SECRET}"),
        ("/mine", None),
    ]


def test_works_in_a_spawned_rank_though_its_pickle_holds_no_secret(https, sink):
    assert SECRET.encode() not in pickle.dumps(sink)
    deliver_in_spawned_process(sink, ALARMED)
    assert [post[:2] for post in https.posts] == [(f"/hooks/{SECRET}", f"Bearer {SECRET}")] * 2


def test_says_why_it_cannot_work_in_an_unrelated_process(sink):
    for name in [name for name in os.environ if name.startswith("STEPWATCH_SECRET_")]:
        del os.environ[name]
    assert "made in another process" in failure_of(sink, ALARMED)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"url": None}, "needs a url"),
        ({"url": f"file:///{SECRET}"}, "http:// or https://"),
        ({"url": f"https://127.0.0.1:{SECRET}"}, "http:// or https://"),
        ({"url": SECRET.encode()}, "must be a string"),
        ({"token": f"{SECRET}\nmore"}, "one line"),
        ({"ca_file": "absent.pem"}, "'absent.pem'"),
        ({"kinds": ["stal"]}, "'stall'.*not 'stal'"),
    ],
)
def test_wrong_arguments_raise_without_quoting_a_secret(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint) as caught:
        WebhookSink(**{"url": "https://127.0.0.1", **arguments})
    assert SECRET not in str(caught.value)


def test_example_posts_a_real_stall_and_leaves_the_url_nowhere(https, tmp_path):
    env = {"STEPWATCH_WEBHOOK_URL": f"{https.url}/{SECRET}", "SSL_CERT_FILE": https.ca_file}
    outcome = run_example("sink_webhook.py", env=env)
    assert kinds(https).index("stall") < kinds(https).index("recovered")
    assert SECRET not in outcome.output
    written = [path for path in (tmp_path / "stepwatch").rglob("*") if path.is_file()]
    assert "report.html" in [path.name for path in written]
    assert not any(SECRET.encode() in path.read_bytes() for path in written)
