"""Requests to S3 and Cloud Storage: a passing error is retried, and a lasting one reported."""

import os
import re
import sys
import time
from functools import cache
from http import HTTPStatus
from typing import Any

from slicewise.spec.errors import InputError, RunError, import_extra

_PAUSE = 4  # the most seconds between two tries
_PATIENCE = "SLICEWISE_STORAGE_PATIENCE"
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or gcloud auth application-default login",
}
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

_answered: set[tuple[str, str]] = set()  # the buckets and the kinds of request that have worked
_outages: dict[str, tuple[float, float]] = {}  # a bucket's first and last failure since then


class StorageError(RunError):
    """No OSError, which callers take for a missing or a damaged file."""


def patience(variable: str = _PATIENCE, usual: int = 120) -> float:
    """The seconds for which a service may fail before the command does."""
    given = os.environ.get(variable, str(usual))
    if not re.fullmatch(r"\d+(\.\d*)?", given):
        raise InputError(f"{variable}={given} should be a number of seconds")
    return float(given)


def causes(error: BaseException) -> list[BaseException]:
    """The error, and each that led to it. Clients wrap the one that tells what happened."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain


def request(method: str, url: str, *arguments: Any, **options: Any) -> Any:
    """Call an fsspec method. `url` is the address that it concerns, and not an argument."""
    scheme, _, name = url.split("/")[:3]
    bucket, pause = f"{scheme}//{name}", 0.25
    while True:
        began = time.monotonic()
        try:
            result = getattr(client(scheme[:-1]), method)(*arguments, **options)
        except (FileNotFoundError, FileExistsError, InputError):
            _outages.pop(bucket, None)
            raise
        except Exception as error:  # the clients share no base class
            if _s3_status(error) == HTTPStatus.PRECONDITION_FAILED:  # s3fs knows only Amazon's form
                raise FileExistsError(url) from None
            said = re.sub(r'(https?://[^/\s]+)[^\s"]*', r"\1", " ".join(str(error).split()))
            cause = said[:200] or type(error).__name__
            if _s3_refused(error) if scheme == "s3:" else _gcs_refused(error):
                raise (StorageError if (bucket, method) in _answered else InputError)(
                    f"{url} was refused ({cause}); check the address, the bucket's permissions "
                    f"and the credentials: {_CREDENTIALS[scheme[:-1]]}"
                ) from None
            _note_failure(bucket, began, cause)
            time.sleep(pause := min(2 * pause, _PAUSE))
        else:
            _outages.pop(bucket, None)
            _answered.add((bucket, method))
            return result


def _s3_status(error: Exception) -> int | None:
    """s3fs raises an OSError from botocore's error, which has the server's response."""
    response = getattr(error.__cause__, "response", None)
    if not isinstance(response, dict):
        return None
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def _s3_refused(error: Exception) -> bool:
    """Whether trying again can't help."""
    from botocore import exceptions

    local = (
        exceptions.NoCredentialsError,
        exceptions.PartialCredentialsError,
        exceptions.CredentialRetrievalError,
        exceptions.ProfileNotFound,
        exceptions.ParamValidationError,
    )
    if isinstance(error, (PermissionError, *local)) or isinstance(error.__cause__, local):
        return True
    if _s3_status(error) == HTTPStatus.BAD_REQUEST:
        # With no body, as for HEAD, the code is the status. Others, such as RequestTimeout, pass.
        return error.__cause__.response["Error"].get("Code") == "400"  # type: ignore[union-attr]
    return _s3_status(error) in _DENIED


def _gcs_refused(error: Exception) -> bool:
    from gcsfs.retry import HttpError
    from google.auth.exceptions import DefaultCredentialsError

    if isinstance(error, HttpError):
        return error.code in _DENIED
    if isinstance(error, PermissionError | DefaultCredentialsError):
        return True
    # For 403 and 400, gcsfs raises a plain OSError or ValueError: the status, and then the path.
    return str(error).startswith(("Forbidden: ", "Bad Request: "))


def _note_failure(bucket: str, began: float, cause: str) -> None:
    """All requests share one clock, or each step of giving up would wait as long again."""
    allowed, now = patience(), time.monotonic()
    first, last = _outages.get(bucket, (began, began))
    if began - last > 2 * _PAUSE:  # nothing has been tried since, so that one may long be over
        first = last = began
    _outages[bucket] = first, now
    if now - first >= allowed:
        raise StorageError(
            f"{bucket} has failed for {allowed:g} s ({cause}); check the network and the "
            f"endpoint, or raise {_PATIENCE}"
        ) from None
    if last - first < _PAUSE <= now - first:
        print(f"{bucket} is failing ({cause}); trying for up to {allowed:g} s", file=sys.stderr)


@cache
def client(scheme: str) -> Any:
    """Without a cache of listings, since other hosts and TensorStore write behind its back."""
    if scheme == "s3":
        once = {"retries": {"total_max_attempts": 1}, "read_timeout": 60}  # `request` retries
        s3fs = import_extra("s3fs", "s3", "an s3:// address")
        s3 = s3fs.S3FileSystem(use_listings_cache=False, config_kwargs=once)
        s3.retries = 1
        return s3
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # which asks the metadata server
    gcsfs = import_extra("gcsfs.core", "gcs", "a gs:// address")
    token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None
    return gcsfs.GCSFileSystem(use_listings_cache=False, token=token)


def kvstore(url: str) -> dict[str, Any]:
    """An address as TensorStore wants it, with the endpoint and the patience of `request`."""
    scheme, _, bucket, path = url.split("/", 3)
    store = {"bucket": bucket, "path": path}
    retries = {"max_retries": int(patience() / _PAUSE) + 3, "max_delay": f"{_PAUSE}s"}
    if scheme == "gs:":
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            # TensorStore takes these only from the environment, and would ask Google for a token.
            endpoint = emulator if "://" in emulator else f"http://{emulator}"
            os.environ["TENSORSTORE_GCS_HTTP_URL"] = endpoint
            os.environ["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = "none"
        elif os.environ.get("TENSORSTORE_GCS_BACKEND") == "gcs_grpc":  # Orbax's switch
            return {"driver": "gcs_grpc", **store}  # a zonal bucket speaks only gRPC
        return {"driver": "gcs", "gcs_request_retries": retries, **store}
    return {"driver": "s3", "s3_request_retries": retries, **store, **_s3_settings()}


@cache
def _s3_settings() -> dict[str, Any]:
    """What botocore has found, wherever AWS's tools keep it."""
    found = client("s3").s3.meta
    from botocore.session import get_session

    # TensorStore's own search logs an error for each place that has no credentials, at every save.
    kinds = {"env": "environment", "shared-credentials-file": "profile", "iam-role": "imds"}
    kind = kinds.get(get_session().get_credentials().method, "default")
    # Its stand-in for conditional writes sends a header that SeaweedFS answers for ever with 412.
    settings = {"aws_credentials": {"type": kind}, "use_conditional_write": True}
    if not found.endpoint_url.endswith(".amazonaws.com"):
        settings |= {"endpoint": found.endpoint_url.rstrip("/"), "aws_region": found.region_name}
    return settings
