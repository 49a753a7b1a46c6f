"""A run on a store of 15 trillion tokens in a local S3 server: its start, and what it fetches.

    python benchmarks/bucket_corpus.py [--seq-len N[,...]] [--batches N]

Needs SeaweedFS's `weed` on the PATH. The store has a real index and manifest for 111,759 shards of
2**27 16-bit tokens. One shard is generated, and the reader is given that one's name for each of
them. A relay before the server counts the requests and the bytes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
TOKENS, SHARD_TOKENS, ROWS = 15 * 10**12, 2**27, 64


def train_set(store, seq_len):
    """In the child, from its start: each line that it prints ends a stage."""
    from contextlib import nullcontext

    from slicewise.data.own_store import ShardId
    from slicewise.intake.request import new_request
    from slicewise.intake.with_data import with_data, with_tokenizer

    ShardId.name = ShardId(0).name
    request = new_request({"data": {"train": store, "seq_len": seq_len, "batch_size": ROWS}})
    rows = with_data(*with_tokenizer(request), lambda *_: nullcontext())[1].train_set(1)
    for step, _ in enumerate(sys.stdin):
        print(json.dumps(int(rows.batch(range(step * ROWS, (step + 1) * ROWS)).loss_mask.sum())))
        sys.stdout.flush()


def generate(folder, local):
    import numpy as np

    from slicewise.data.own_store import ShardId, finish_store
    from slicewise.data.shard import Layout, Origin, Passage, ShardWriter, files_of
    from slicewise.data.store import Window
    from slicewise.data.tokenizer import Bytes

    generator, layout, size = np.random.default_rng(0), Layout("<u2", False), 2**22
    opens = generator.random(size) < 1 / 1000
    window = Window(generator.integers(256, size=size), opens, np.ones(size, bool))
    marks, origin = np.flatnonzero(opens), Origin("", "generated", "row", size, 4 * size)
    with closing(ShardWriter(local, layout, salt=0)) as writer:
        for _ in range(SHARD_TOKENS // size):
            writer.append(Passage(window, marks, np.arange(len(marks)) + 1, [origin]))
        header = writer.finish(last=True)
    for file in files_of(local, layout):
        (folder / file.name).copy_from(file)
    shards = [(ShardId(number), header) for number in range(-(-TOKENS // SHARD_TOKENS))]
    finish_store(folder, shards, layout, Bytes())
    # Shards that are all alike make a small index. This is that of shards which differ.
    sizes = generator.integers([2**26, 2**16, 0], [2**27, 2**17, 2**16], (len(shards), 3)).tolist()
    varied = [header._replace(tokens=a, documents=b, salt=c) for a, b, c in sizes]
    shards = [(ShardId(number), one) for number, one in enumerate(varied)]
    finish_store(local.parent / "varied", shards, layout, Bytes())
    index = (local.parent / "varied" / "index.bin").stat().st_size
    print(f"With shards of unequal sizes, a start would fetch {index:,} bytes more")


def main():
    from bucket_support import Meter, Server, environment

    from slicewise.files import clients
    from slicewise.files.paths import locate

    class Relay(Meter):
        """Counts what the server sends as objects' bytes, and apart from that all that passes."""

        def __init__(self, port):
            self.requests, self.bodies = [], []
            super().__init__(port)

        def note(self, data):
            if data.startswith((b"GET ", b"HEAD ")):
                self.requests.append(data[:4])
            elif data.startswith(b"HTTP/1.1 "):
                self.bodies.append(len(data.partition(b"\r\n\r\n")[2]))
            else:
                self.bodies.append(len(data))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", default="128,2048,8192")
    parser.add_argument("--batches", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = Server("s3", folder)
        os.environ.update(server.environment, SLICEWISE_CACHE=f"{folder}/cache")
        server.start()
        try:
            clients.request("mkdir", "s3://lab", "lab")
            generate(store := locate("s3://lab/store"), Path(folder, "tokens-00000.bin"))
            relay = Relay(server.port)
            for length in map(int, options.seq_len.split(",")):
                command = [sys.executable, __file__, "child", str(store), str(length)]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                began = time.perf_counter()
                child = subprocess.Popen(command, env=os.environ | environment(relay.port), **pipes)
                report(child, relay, began, length, options.batches)
                child.communicate()
        finally:
            server.stop()


def report(child, relay, began, length, batches):
    def stage(count):
        child.stdin.write("\n" * count)
        child.stdin.flush()
        assert all(json.loads(child.stdout.readline()) for _ in range(count))
        counts = len(relay.requests), sum(relay.bodies), relay.take()
        relay.requests, relay.bodies = [], []
        return counts

    requests, first, _ = stage(1)
    print(
        f"seq_len {length}: the first batch of {ROWS} rows after {time.perf_counter() - began:.1f} "
        f"s, from the process's start, with {requests} requests and {first:,} bytes"
    )
    began, rows = time.perf_counter(), batches * ROWS
    requests, fetched, wire = stage(batches)
    trained = 2 * length * rows
    print(
        f"  then {rows / (time.perf_counter() - began):.0f} rows/s, {requests / rows:.2f} requests "
        f"a row, and {fetched / trained:.2f} times the bytes trained on; {wire / trained:.2f} with "
        f"HTTP's headers both ways; {(first + fetched) / (trained + 2 * length * ROWS):.2f} with "
        f"the start"
    )


if __name__ == "__main__":
    train_set(*sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
