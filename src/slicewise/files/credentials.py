"""The credentials of Google's and Amazon's own libraries, and which of their failures pass."""

import os
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

_SCOPE = "https://www.googleapis.com/auth/devstorage.full_control"


def google_credentials() -> Any:
    """With a token, or None if there are none. gcsfs's own search takes any failure for none."""
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError, RefreshError
    from google.auth.transport.requests import Request

    try:
        credentials, _ = google.auth.default(scopes=[_SCOPE])
        credentials.refresh(Request())
    except DefaultCredentialsError:
        if os.getenv("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return None
    except RefreshError as error:
        if _metadata_status(error) == HTTPStatus.NOT_FOUND:  # a machine with no account
            return None
        raise
    return credentials


def google_refused(error: BaseException) -> bool:
    """For an error of google-auth's: whether trying again can't help."""
    from google.auth.exceptions import OAuthError, TransportError

    if isinstance(error, TransportError) or isinstance(error.__cause__, TransportError):
        return _metadata_status(error) == HTTPStatus.FORBIDDEN
    if isinstance(error, OAuthError):  # it has no status, only the standard's word for the reason
        return any(word in str(error) for word in ("invalid_", "unauthorized_", "access_denied"))
    return not getattr(error, "retryable", False)


def _metadata_status(error: BaseException) -> int | None:
    arguments = error.__cause__.args if error.__cause__ else ()
    return next((one.status for one in arguments if hasattr(one, "status")), None)


def amazon_refused(error: BaseException) -> bool:
    """Whether this is an error of finding credentials that trying again can't help."""
    from botocore import exceptions

    if isinstance(error, exceptions.CredentialRetrievalError):
        return error.kwargs["provider"] != "container-role"  # whose agent may not be up yet
    lasting = (
        exceptions.PartialCredentialsError,
        exceptions.ProfileNotFound,
        exceptions.InvalidConfigError,
        exceptions.SSOError,
        exceptions.TokenRetrievalError,
    )
    return isinstance(error, lasting)


def may_come(scheme: str) -> bool:
    """Whether credentials that were not found may yet be. A pod's metadata server does not answer
    in its first seconds, and EC2's is given one second. google-auth knows Google's machines."""
    off = "AWS_EC2_METADATA_DISABLED" if scheme == "s3" else "NO_GCE_CHECK"
    if os.getenv(off, "").lower() == "true":
        return False
    with suppress(OSError):
        if scheme == "s3" and "Amazon" in Path("/sys/class/dmi/id/sys_vendor").read_text():
            return True
    return "KUBERNETES_SERVICE_HOST" in os.environ
