"""Which failures are tried again, against a server on loopback that fails as it is told to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from bucket_support import environment

from slicewise import InputError
from slicewise.files import clients
from slicewise.files.clients import StorageError
from slicewise.files.paths import locate

CONTENT = bytes(range(256))
NAMES = ["plain", "Credentials", "Forbidden: Bad Request", "PreconditionFailed", "a, 401"]
both = pytest.mark.parametrize("scheme", ["s3", "gs"])


class Handler(BaseHTTPRequestHandler):
    """Its errors repeat the object's name, as real servers' do."""

    protocol_version = "HTTP/1.1"  # a write waits for "100 Continue"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body = 200, CONTENT
        if self.server.failures:
            status, code, message = self.server.failures.pop(0)
            body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
            if "/storage/v1/" in self.path:
                body = json.dumps({"error": {"message": message}}).encode()
        elif wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, body = 206, CONTENT[first : last + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def failures(monkeypatch):
    """The next answers: each a status, S3's code for it, and a message."""
    pytest.importorskip("s3fs")
    pytest.importorskip("gcsfs")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.failures = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in environment(server.server_port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(clients, "PAUSE", 0.01)
    monkeypatch.setattr(clients, "_answered", set())
    monkeypatch.setattr(clients, "_outages", {})
    clients.client.cache_clear()  # each remembers its server
    yield server.failures
    clients.client.cache_clear()
    server.shutdown()
    server.server_close()


@both
@pytest.mark.parametrize("name", NAMES)
def test_a_passing_failure_is_tried_again_whatever_the_file_is_called(failures, scheme, name):
    failures.append((409, "OperationAborted", f"a conflict over {name}"))
    assert locate(f"{scheme}://lab/{name}").read_bytes(0, 8) == CONTENT[:8]
    assert not failures


@pytest.mark.parametrize(
    ("scheme", "failure"),
    [
        ("s3", (403, "AccessDenied", "no")),
        ("s3", (403, "SomethingNew", "no")),
        ("s3", (401, "Unauthorized", "no")),
        ("s3", (400, "400", "no")),
        ("gs", (403, "", "no")),
        ("gs", (401, "", "no")),
        ("gs", (400, "", "invalid name")),
    ],
)
def test_a_refusal_is_reported_at_once(failures, scheme, failure):
    failures += [failure] * 9
    with pytest.raises(InputError, match="was refused"):
        locate(f"{scheme}://lab/file").read_bytes(0, 8)
    assert failures


def test_a_profile_that_is_not_there_is_a_refusal(failures, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(InputError, match=r"was refused .*absent"):
        locate("s3://lab/file").read_bytes()


def test_a_conditional_write_that_loses_is_known_by_its_status(failures):
    failures.append((412, "InOtherWords", "no"))
    with pytest.raises(FileExistsError):
        locate("s3://lab/lock").write_bytes(b"mine", exclusive=True)


def test_an_open_file_outlasts_a_failure_and_an_outage_is_no_oserror(failures, monkeypatch):
    conflict = (409, "OperationAborted", "later")
    with locate("s3://lab/file").open() as file:
        failures.append(conflict)
        file.seek(-8, 2)
        assert file.peek(1)[:1] + file.read() == CONTENT[-8:-7] + CONTENT[-8:]
        monkeypatch.setenv("SLICEWISE_STORAGE_PATIENCE", "0")
        failures.append(conflict)
        file.seek(0)
        with pytest.raises(StorageError, match="has failed for 0 s") as failure:
            file.read(8)
        assert failure.value.code == 75  # which a cluster's job tries again
