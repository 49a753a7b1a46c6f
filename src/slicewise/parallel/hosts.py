"""The hosts of a job: exchanging small values, agreeing on input, and noticing a lost one."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from slicewise.spec.errors import HostLost, InputError, RunError

# XLA has no type for a peer that has gone. Its errors start with a status code and its own words,
# and only that start is matched: the rest can quote a path, or an exception from a callback.
_STATUS = r"[A-Z_]+: (Error dispatching computation: )*"
_GLOO_FAILED = re.compile(_STATUS + r"Gloo [\w -]+ (failed|timed out): ")
_PEER_FAILED = re.compile(
    r"(DEADLINE_EXCEEDED|UNAVAILABLE|ABORTED): "  # what gRPC makes of a silent or absent peer
    rf"|{_STATUS}(Barrier failed|MegaScale|(\S+\.cc:\d+: )?NCCL operation )"
)


def lost_touch(error: BaseException | None) -> bool:
    """Whether this error is the effect of another host's failure."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return bool(_GLOO_FAILED.match(str(error)) or _PEER_FAILED.match(str(error)))
    if type(error) is ValueError:
        # How a failed Gloo collective shows when its result is read. TensorStore raises this type
        # too, with the same status codes, so the code alone says nothing.
        return bool(_GLOO_FAILED.match(str(error)))
    if type(error) is RunError:  # which adds words to another error, and names no cause itself
        return lost_touch(error.__cause__)
    return isinstance(error, HostLost)


def gather(value: Any) -> list[Any]:
    """Every host's value, on every host. It must be JSON, and small."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(longest), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@contextmanager
def together() -> Iterator[None]:
    """All hosts leave this block at once, and bad input on any of them stops them all."""
    try:
        yield
    except InputError as error:
        if jax.process_count() == 1:
            raise
        errors = gather(str(error))
    else:
        errors = gather(None)
    for host, message in enumerate(errors):
        if message:
            where = "" if errors.count(message) == len(errors) else f"on host {host}, "
            raise InputError(where + message)


def require_agreement(facts: Mapping[str, Any]) -> None:
    """Stop every host, with the differences, unless all have the same facts."""
    facts = json.loads(json.dumps(facts))
    # Checksums first: thousands of hosts need not send each other their whole configs.
    checksums = gather(zlib.crc32(json.dumps(facts, sort_keys=True).encode()))
    other = next((host for host, one in enumerate(checksums) if one != checksums[0]), None)
    if other is None:
        return
    everyone = gather(facts)
    first, second = everyone[0], everyone[other]
    differences = [
        f"{key} is {first.get(key)} on host 0 and {second.get(key)} on host {other}"
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    raise InputError(
        f"the hosts disagree: {'; '.join(differences)}. "
        "Give all of them the same command, packages, data and run folder"
    )
