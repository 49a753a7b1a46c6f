"""The result of one check of a kernel, a model or a machine."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str  # What was measured, or what is wrong and what to do about it.
