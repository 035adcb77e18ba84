import json
import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock

import pytest

from stepwatch.runtime.progress import http_post
from tests.support.needs import need_module


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(http_post, "TIMEOUT_SECONDS", 120)
    with mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
        yield


class Post(NamedTuple):
    path: str
    authorization: str | None
    body: dict


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.headers["Content-Type"] == "application/json"
        assert self.headers["Idempotency-Key"] == body.get("id", self.headers["Idempotency-Key"])
        status = server.status
        post = Post(self.path, self.headers["Authorization"], body)
        (server.posts if status == 200 else server.refused).append(post)
        server.may_answer.wait()
        # Real servers quote the request in their errors.
        self.send_response(status, f"{self.path} {post.authorization}")
        self.send_header("Location", f"{server.url}/elsewhere")
        if server.retry_after:
            self.send_header("Retry-After", server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def https(tmp_path):
    """A server with a certificate authority of its own. Set `status` to make it refuse."""
    need_module("trustme")
    import trustme

    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = f"https://127.0.0.1:{server.server_port}"
    server.ca_file = str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(server.ca_file)
    server.posts, server.refused, server.status, server.retry_after = [], [], 200, None
    server.may_answer = threading.Event()
    server.may_answer.set()
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    yield server
    server.may_answer.set()
    server.shutdown()
    server.server_close()
    thread.join()
