"""A lock in a bucket, which lapses when its holder stops renewing it."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from slicewise.files.bucket import BucketPath
from slicewise.files.clients import StorageError

RENEWAL_SECONDS, LAPSE_SECONDS = 3.0, 15.0


class PeriodicTask:
    """Work that a thread does until it fails. `pause` is given the seconds that it last took."""

    def __init__(self, work: Callable[[], None], pause: Callable[[float], float]) -> None:
        self._error: Exception | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, args=(work, pause), daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _repeat(self, work: Callable[[], None], pause: Callable[[float], float]) -> None:
        took = 0.0
        try:
            while not self._stopped.wait(pause(took)):
                began = time.monotonic()
                work()
                took = time.monotonic() - began
        except Exception as error:
            self._error = error


class Lease:
    """Holders are numbered, and the highest number holds. Each makes its own object, with a write
    that only one can win, and keeps changing it. No two machines' clocks are compared."""

    def __init__(self, folder: BucketPath) -> None:
        self._folder, self.holder, self.previous = folder, uuid.uuid4().hex, ""
        self._renewals: PeriodicTask | None = None

    def take(self, dead: str | None = None) -> bool:
        """False if a living process has it. `dead` is a holder that need not be waited for."""
        number, seen = self._newest()
        self.previous, deadline = seen.partition(" ")[0], time.monotonic() + LAPSE_SECONDS
        while seen and self.previous != dead and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 3)
            now = self._newest()
            if now[1] and now != (number, seen):
                return False
            number, seen = now
        self._own = self._folder / str(number + 1)
        with suppress(FileExistsError):  # which a retry of a write that did arrive gets too
            self._own.write_bytes(self.holder.encode(), exclusive=True)
        if self._newest() != (number + 1, self.holder):
            return False
        (self._folder / str(number)).unlink()
        self._renewals = PeriodicTask(self._renew, lambda _: RENEWAL_SECONDS)
        return True

    def confirm(self) -> None:
        """Before any change that a later holder must not see: this one may have been frozen."""
        if self._number() != int(self._own.name):
            raise StorageError(
                f"another process has taken over {self._folder.parent}, so this one stops"
            )

    def release(self) -> None:
        if self._renewals:
            self._renewals.stop()
            with suppress(StorageError):  # it will lapse
                self._own.write_bytes(b"")

    def check(self) -> None:
        """Raise what a renewal has failed with."""
        if self._renewals:
            self._renewals.check()

    def _renew(self) -> None:
        self.confirm()
        self._own.write_bytes(f"{self.holder} {time.time()}".encode())

    def _number(self) -> int:
        return max((int(one.name) for one in self._folder.glob("[0-9]*")), default=0)

    def _newest(self) -> tuple[int, str]:
        while number := self._number():
            with suppress(FileNotFoundError):  # removed by the next holder, a moment ago
                return number, (self._folder / str(number)).read_text()
        return 0, ""
