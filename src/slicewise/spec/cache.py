"""Where Slicewise keeps what it can make again."""

import os
from pathlib import Path


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "slicewise")
    return Path(os.path.expanduser(os.getenv("SLICEWISE_CACHE") or usual))
