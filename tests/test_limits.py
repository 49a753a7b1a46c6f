"""Input past a limit is refused by name, by a process that has too little memory to hold it."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import corpus_of
from tensorboardX.record_writer import masked_crc32c

from slicewise import InputError
from slicewise.spec import limits
from slicewise.spec.config_file import load_config

GIB = 2**30
CAPPED = """
import os, resource, sys
os.environ['OMP_NUM_THREADS'] = '1'  # each thread's stack counts
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**29,) * 2)
from typer.testing import CliRunner
from slicewise.cli.app import app
for line in sys.argv[1:]:
    result = CliRunner().invoke(app, line.split())
    print(result.exit_code, repr(result.stderr or result.exception))
"""


def sparse(name, start, size=8 * GIB):
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(size)


def write_inputs():
    sparse("line.jsonl", b'{"text": "')
    length = (4 * GIB).to_bytes(8, "little")
    sparse("long.tfrecord", length + int(masked_crc32c(length)).to_bytes(4, "little"))
    for name, byte in (("words.txt.zst", b"a"), ("blank.jsonl.zst", b" ")):
        Path(name).write_bytes(pa.compress(byte * 2**24, "zstd", asbytes=True) * 1000)
    repeated = pa.DictionaryArray.from_arrays([0] * 1000, ["a" * 2**25])
    pq.write_table(
        pa.table({"text": repeated}), "r.parquet", compression="zstd", store_schema=False
    )
    sparse("large.yaml", b"run:")
    Path("deep.yaml").write_text("data: {train: " + "[" * 10**5)
    Path("loop.yaml").write_text("data: &a {train: *a}")
    for name, copies, lines in (("aliases.yaml", 10, 12), ("chain.yaml", 1, 2000)):
        rows = (f"a{n + 1}: &a{n + 1} [{f'*a{n},' * copies}]\n" for n in range(lines))
        Path(name).write_text("a0: &a0 x\n" + "".join(rows))
    for folder in ("model", "large", "deep"):
        Path(folder).mkdir()
    sparse("large/config.json", b"{")
    Path("deep/config.json").write_text("[" * 10**6)
    Path("model/config.json").write_text('{"model_type": "llama"}')
    sparse("model/model.safetensors", (90 * 2**20).to_bytes(8, "little"))


REFUSED = {
    "prepare data.train=line.jsonl": "line 1: longer than the limit of 256 MiB",
    "prepare data.train=long.tfrecord": "record 1: longer than the limit of 256 MiB",
    "prepare data.train=words.txt.zst": "expands past the limit of 200 times",
    "prepare data.train=blank.jsonl.zst": "expands past the limit of 200 times",
    "prepare data.train=r.parquet": "expands past the limit of 200 times",
    "prepare large.yaml": "of up to 4 MiB",
    **{
        f"prepare {name}.yaml": "past the limit of 100,000 values or 20 levels"
        for name in ("deep", "loop", "aliases", "chain")
    },
    "prepare model.layers=1e9": "model.layers=1e9 is past the limit of 10,000",
    "export large out": "config.json is past the limit of 4 MiB",
    "export deep out": "config.json is not a JSON object",
    "export model out": "header of 94,371,840 bytes, past the limit of 32 MiB",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_files_past_a_limit_are_refused_under_a_cap_on_memory():
    write_inputs()
    ran = subprocess.run([sys.executable, "-c", CAPPED, *REFUSED], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for expected, line in zip(REFUSED.values(), ran.stdout.splitlines(), strict=True):
        assert line.startswith("2 ") and expected in line


def test_a_config_may_use_aliases_and_list_many_files():
    files = [f"shard-{n}.txt" for n in range(3000)]
    Path("a.yaml").write_text(f"data: {{train: &all {json.dumps(files)}, eval: *all}}")
    assert load_config("a.yaml").data.eval == files


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(messages | length * 10 ** 9) }}",
    ],
)
def test_a_chat_template_is_stopped_at_its_limits_and_the_next_one_runs(template, monkeypatch):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("a.jsonl").write_text(json.dumps({"messages": chat}))
    Path("own.jinja").write_text(template)
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.3)
    with pytest.raises(InputError, match="line 1: the chat template took more than the limit"):
        corpus_of("a.jsonl", field="messages", chat_template="own.jinja")
    assert corpus_of("a.jsonl", field="messages", chat_template="simple").spans[0].tokens
