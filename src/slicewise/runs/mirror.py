"""A run's logs in a bucket, where nothing can be appended to: kept on a disk, and sent whole."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slicewise.files.bucket import BucketPath
from slicewise.files.clients import StorageError
from slicewise.files.lease import RENEWAL_SECONDS, Lease, PeriodicTask
from slicewise.files.paths import download, files_in, remove_folder

INBOX = "events.new"  # an object for each event of a process that doesn't hold the lease
_HOLDER = ".holder"


class Mirror:
    def __init__(self, remote: BucketPath, local: Path, lease: Lease) -> None:
        """The caller has locked `local`, so whoever used it last has ended."""
        self._remote, self._local, self._lease = remote, local, lease
        self._sent: dict[str, tuple[int, int]] = {}
        self._sending = threading.Lock()

    def take(self) -> bool:
        """False if another process is training there."""
        holder = self._local / _HOLDER
        dead = holder.read_text() if holder.exists() else None
        if not self._lease.take(dead):
            return False
        # What a killed process left here is newer than what it had sent.
        if not dead or self._lease.previous != dead:
            remove_folder(self._local)
            self._local.mkdir(parents=True, exist_ok=True)
            for name in ("metrics.jsonl", "events.jsonl"):
                with suppress(FileNotFoundError):
                    download(self._remote / name, self._local / name)
            self._sent = self._versions()
        holder.write_text(self._lease.holder)
        return True

    @contextmanager
    def kept(self) -> Iterator[None]:
        self._sends = PeriodicTask(self.send, lambda took: max(RENEWAL_SECONDS, 20 * took))
        try:
            self._collect()
            yield
        except BaseException:
            with suppress(StorageError):  # the first error says more
                self._close()
            raise
        self._close()

    def check(self) -> None:
        self._lease.check()
        self._sends.check()

    def send(self) -> None:
        with self._sending:
            self._lease.confirm()
            for name, version in self._versions().items():
                if self._sent.get(name) != version:
                    with suppress(FileNotFoundError):
                        (self._remote / name).write_bytes((self._local / name).read_bytes())
                    self._sent[name] = version

    def _collect(self) -> None:
        if events := (self._remote / INBOX).files():
            with (self._local / "events.jsonl").open("ab") as file:
                file.writelines(event.read_bytes() for event in events)
            self.send()
            for event in events:
                event.unlink()

    def _close(self) -> None:
        self._sends.stop()
        self.send()
        remove_folder(self._local)

    def _versions(self) -> dict[str, tuple[int, int]]:
        stats = {}
        for name in files_in(self._local):
            with suppress(FileNotFoundError):  # W&B's files come and go
                stats[name] = (self._local / name).stat()
        return {n: (stat.st_size, stat.st_mtime_ns) for n, stat in stats.items() if n != _HOLDER}
