"""Run a chat template, which is someone else's code, within limits of time and memory.

Jinja's sandbox stops a template from reaching out, and not from looping or allocating without
end. So `template.py` runs in a child process, whose limits the system enforces.
"""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any

from slicewise.data.chat_encoder import marker_tokens
from slicewise.data.tokenizer import Tokenizer
from slicewise.spec import limits
from slicewise.spec.errors import InputError

_LOCK = threading.Lock()
_REMEDY = "for training or evaluation, set data.chat_template=simple or name a Jinja file"


class Template:
    def __init__(self, tokenizer: Tokenizer, today: date) -> None:
        self._sources = {
            name: source
            for name, source in tokenizer.chat_templates.items()
            if source and name in ("default", "tool_use")
        }
        if not self._sources:
            raise InputError(f"the tokenizer has no chat template; {_REMEDY}")
        portable = tokenizer.portable
        self._settings = [
            self._sources,
            portable.special_tokens,
            marker_tokens(portable),
            today.isoformat(),
        ]

    def ask(self, method: str, *arguments: Any, for_tools: bool = False) -> Any:
        """Call a method of `template.Renderer`, on the template that transformers would choose."""
        name = "tool_use" if for_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InputError(f"the tokenizer has no template for a chat without tools; {_REMEDY}")
        with _LOCK:
            child = _child()
            fresh = None if child.settings == self._settings else self._settings
            call = [fresh, limits.TEMPLATE_SECONDS, name, method, arguments]
            request = json.dumps(call, default=str)
            child.settings = self._settings
            try:
                child.stdin.write(request.encode() + b"\n")
                child.stdin.flush()
                result, error = json.loads(child.stdout.readline())
            except BaseException as failure:  # after Ctrl-C too: its answer would be the next one's
                _end(child)
                _child.cache_clear()
                if not isinstance(failure, OSError | ValueError):
                    raise
                error = (
                    f"took more than the limit of {limits.TEMPLATE_SECONDS} s or "
                    f"{limits.TEMPLATE_MEMORY // limits.MIB:,} MiB for one conversation; "
                    "split it into shorter ones, or set data.chat_template to another"
                )
        if error:
            raise InputError(f"the chat template {error}")
        return result


@cache
def _child() -> Any:
    command, pipe = [sys.executable, "-P", "-m", "slicewise.data.template"], subprocess.PIPE
    child: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    child.settings = None  # those that it was last sent
    atexit.register(_end, child)
    return child


def _end(child: Any) -> None:
    with suppress(OSError), child:
        child.kill()
