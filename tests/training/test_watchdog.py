"""What the watchdog takes for progress while a run sets itself up."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock
from support import corpus_of, start_command, write_corpus

from slicewise.data import prepare
from slicewise.launch.supervisor import _free_port
from slicewise.processes import Parent
from slicewise.training.watchdog import Watchdog

pytestmark = pytest.mark.slow


def fires(work, monkeypatch):
    fired = threading.Event()
    monkeypatch.setattr(Watchdog, "_exit", lambda self: fired.set())
    with Watchdog(1, Parent()) as watchdog, watchdog.fed_by_work():
        work(fired)
    return fired.is_set()


@pytest.mark.parametrize("command", ["train", "check"])
def test_a_host_that_no_other_joins_ends_with_a_message(command):
    job = ["--hosts=2", "--host-id=0", f"--coordinator=127.0.0.1:{_free_port()}"]
    host = start_command(command, *job, "faults.hang_seconds=2")
    assert "join the other hosts; if it is only slow" in host.communicate(timeout=200)[1]
    assert host.returncode == 76


def test_a_download_is_progress_until_it_stalls(monkeypatch):
    def download(fired):
        with open("weights", "wb", buffering=0) as file:
            for _ in range(40):
                file.write(bytes(2**14))
                time.sleep(0.05)

    assert not fires(download, monkeypatch)
    assert fires(lambda fired: fired.wait(60), monkeypatch)


def test_waiting_for_another_process_to_tokenize_is_no_hang(monkeypatch):
    def held(path):
        lock = FileLock(path, thread_local=False)
        with ThreadPoolExecutor(1) as other:
            other.submit(lock.acquire)
        threading.Timer(2, lock.release).start()
        return FileLock(path)

    monkeypatch.setattr(prepare, "FileLock", held)
    assert not fires(lambda fired: corpus_of(write_corpus()), monkeypatch)
