import os
import threading
from typing import NamedTuple
from urllib.parse import parse_qs

import pytest

from tests.support.needs import need_module


class Request(NamedTuple):
    method: str
    path: str
    sent: int
    received: int


class Bucket:
    """moto's S3. With `prefix`, it acts as S3 does for rights to the keys under that prefix."""

    def __init__(self, application):
        self._application = application
        self.prefix, self.requests = None, []

    def __call__(self, environment, respond):
        from werkzeug.wrappers import Response

        method, path = environment["REQUEST_METHOD"], environment["PATH_INFO"]
        (listed,) = parse_qs(environment["QUERY_STRING"]).get("prefix", [None])
        key = path.removeprefix("/bucket/") if listed is None else listed
        denial = Response("<Error><Code>AccessDenied</Code></Error>", 403)
        answer = denial
        if self.prefix is None or key.startswith(self.prefix):
            answer = Response.from_app(self._application, environment, buffered=True)
        if self.prefix is not None and answer.status_code == 404:
            answer = denial
        sent = int(environment.get("CONTENT_LENGTH") or 0)
        self.requests.append(Request(method, path, sent, len(answer.get_data())))
        return answer(environment, respond)


@pytest.fixture(scope="module")
def _server():
    for name in ("moto", "flask", "s3fs"):
        need_module(name)
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, Bucket(create_backend_app("s3")), threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    yield server
    server.shutdown()
    thread.join()


@pytest.fixture
def s3(_server, monkeypatch):
    """`s3://bucket` on loopback. `s3.other` is another process's client."""
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_server.server_port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("stepwatch.formats.run_folder.ANSWER_SECONDS", 120)
    monkeypatch.setattr("stepwatch.runtime.run.output.FLUSH_SECONDS", 120)
    bucket = _server.app
    bucket.prefix = None
    bucket.other = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    bucket.other.makedirs("bucket", exist_ok=True)
    bucket.requests.clear()
    yield bucket
    s3fs.S3FileSystem.clear_instance_cache()
