"""Tests with more slow and silent clients than the server has file descriptors."""

import json
import resource
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest

from kogtune.server import connections, running
from tests.support.servers import Script, in_a_process, in_a_thread, until

FILES, CLIENTS = 1024, 1100
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
STAGES = {
    "silent": b"",
    "half of the headers": POST,
    "half of the body": POST + b"Content-Length: 100\r\n\r\n{",
    "idle after an answer": b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "nonsense": b"\x16\x03\x01 not HTTP\r\n\r\n",
}


def connect(served):
    return socket.create_connection(("127.0.0.1", urlsplit(served.url).port), timeout=60)


@pytest.fixture
def many_files():
    """Raise the limit of open files in this process, which holds the clients' sockets."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 2 * CLIENTS), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.slow
def test_clients_stalled_at_any_stage_do_not_block_other_requests(model, many_files, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, FILES))

    with (
        (tmp_path / "log").open("w") as log,
        in_a_process(model("tiny"), "--device", "cpu", stderr=log, preexec_fn=limit) as served,
    ):
        for stage, opening in STAGES.items():
            with ExitStack() as clients:
                for _ in range(CLIENTS):
                    with suppress(ConnectionError):
                        clients.enter_context(connect(served)).sendall(opening)
                answers = served.ask(None, "/health"), served.ask({"prompt": [1], "max_tokens": 2})
                assert [status for status, _ in answers] == [200, 200], stage
    assert (tmp_path / "log").stat().st_size < 2000


def test_a_request_that_waits_for_the_engine_keeps_its_connection(model, db, monkeypatch):
    monkeypatch.setattr(running, "connection_limit", lambda: 4)
    with in_a_thread(model("talker"), db) as served, ExitStack() as clients:
        script = Script(served, monkeypatch, "fine", free=0)
        waiting = clients.enter_context(served.sending({"prompt": "Hello"}))
        until(script.began.is_set)
        oldest, *_ = [clients.enter_context(connect(served)) for _ in range(8)]
        with suppress(ConnectionResetError):
            assert oldest.recv(1) == b""
        script.let_go.set()
        assert json.load(waiting.getresponse())["choices"][0]["text"] == "fine"


def test_a_connection_that_never_finishes_its_headers_is_closed(model, db, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_TIMEOUT_S", 0.1)
    with in_a_thread(model("tiny"), db) as served, connect(served) as client:
        client.sendall(POST)
        assert client.recv(1) == b""
