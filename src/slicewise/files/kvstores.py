"""A bucket as TensorStore's key-value store, with the credentials that s3fs or gcsfs has found.

TensorStore's own search knows fewer kinds, and may end as another identity or as none. It takes no
token from Python either, but it can ask a container's or a machine's metadata server for one, and
again when that expires. So such a server runs here, on loopback and under a secret path.
"""

import json
import os
import secrets
import threading
from datetime import UTC, datetime, timedelta
from functools import cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import tensorstore as ts

from slicewise.files.clients import PAUSE, client, is_zonal, patience, retried
from slicewise.spec.errors import InputError, RunError

_SECRET = secrets.token_hex(16)
_AMAZON_LASTS = timedelta(minutes=9)  # botocore renews what has less than ten minutes left


def kvstore(url: str) -> dict[str, Any]:
    """An address as TensorStore wants it, with the endpoint and the patience of `request`."""
    scheme, _, bucket, path = url.split("/", 3)
    store = {"bucket": bucket, "path": path}
    retries = {"max_retries": int(patience() / PAUSE) + 3, "max_delay": f"{PAUSE}s"}
    if scheme == "s3:":
        return {"driver": "s3", "s3_request_retries": retries, **store, **_s3_settings(url)}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        # TensorStore takes these only from the environment, and would ask Google for a token.
        endpoint = emulator if "://" in emulator else f"http://{emulator}"
        os.environ["TENSORSTORE_GCS_HTTP_URL"] = endpoint
        os.environ["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = "none"
    elif os.environ.get("TENSORSTORE_GCS_BACKEND") == "gcs_grpc" or is_zonal(url):  # as in Orbax
        return {"driver": "gcs_grpc", **store}
    else:
        _lend_google_token()
    return {"driver": "gcs", "gcs_request_retries": retries, **store}


def _s3_settings(url: str) -> dict[str, Any]:
    """What botocore has found, wherever AWS's tools keep it."""
    method, keys = retried(url, "credentials", _amazon_keys)
    if keys.token:
        credentials = {"type": "ecs", "endpoint": f"http://{_server()}/s3"}
    else:
        # Keys that never expire, which that protocol can't carry. TensorStore's whole search logs
        # an error for each place that has none, at every save.
        kinds = {"env": "environment", "shared-credentials-file": "profile"}
        credentials = {"type": kinds.get(method, "default")}
    # Its stand-in for conditional writes sends a header that SeaweedFS answers for ever with 412.
    settings = {"aws_credentials": credentials, "use_conditional_write": True}
    found = client("s3").s3.meta
    if not found.endpoint_url.endswith(".amazonaws.com"):
        settings |= {"endpoint": found.endpoint_url.rstrip("/"), "aws_region": found.region_name}
    return settings


def _amazon_keys(s3: Any) -> tuple[str, Any]:
    from botocore.exceptions import NoCredentialsError
    from fsspec.asyn import sync

    s3.connect()
    if not (found := sync(s3.loop, s3.session.get_credentials)):
        raise NoCredentialsError
    return found.method, sync(s3.loop, found.get_frozen_credentials)


def _as_amazons_container() -> dict[str, Any]:
    _, keys = retried("s3://", "credentials", _amazon_keys)
    return {
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "Token": keys.token,
        "Expiration": f"{datetime.now(UTC) + _AMAZON_LASTS:%Y-%m-%dT%H:%M:%SZ}",
    }


@cache
def _lend_google_token() -> None:
    """A key file or a user's login, TensorStore still reads for itself."""
    ts.parse_tensorstore_flags(["slicewise", f"--tensorstore_gce_metadata_root={_server()}/gs"])


def _as_googles_machine() -> dict[str, Any] | None:
    """One answer serves as the account's description and as its token. None is anonymous."""

    def renewed(gcs: Any) -> Any:
        gcs.credentials.maybe_refresh()
        return gcs.credentials.credentials

    if not (found := retried("gs://", "credentials", renewed)):
        return None
    left = found.expiry.replace(tzinfo=UTC) - datetime.now(UTC) if found.expiry else timedelta(1)
    token = {"access_token": found.token, "expires_in": int(left.total_seconds())}
    return {"email": "default", "scopes": [], "token_type": "Bearer", **token}


class _Lender(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        secret, _, rest = self.path[1:].partition("/")
        status, answer = HTTPStatus.NOT_FOUND, None
        if secrets.compare_digest(secret.encode(), _SECRET.encode()):
            try:
                answer = _as_amazons_container() if rest == "s3" else _as_googles_machine()
            except (InputError, RunError) as error:
                status, answer = HTTPStatus.FORBIDDEN, {"error": str(error)}
            else:
                status = HTTPStatus.OK if answer else status
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


@cache
def _server() -> str:
    """Its address, up to the secret."""
    if any(os.getenv(name) for name in ("http_proxy", "all_proxy", "ALL_PROXY")):
        direct = os.getenv("no_proxy") or os.getenv("NO_PROXY")
        if direct != "*":  # curl would send the secret to the proxy
            os.environ["no_proxy"] = ",".join(filter(None, [direct, "127.0.0.1"]))
    server = ThreadingTCPServer(("127.0.0.1", 0), _Lender)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True, name="credentials").start()
    return f"127.0.0.1:{server.server_address[1]}/{_SECRET}"
