"""A trained model, as `slicewise.load` returns it."""

import math
import os
import time
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from slicewise.data.tokenizer import Tokenizer, load_tokenizer
from slicewise.inference.sampling import sample
from slicewise.model.blocks import Weights
from slicewise.model.decoder import decoder, head
from slicewise.model.weights import describe_weights
from slicewise.ops import loss
from slicewise.parallel.devices import choose_compute, start_devices
from slicewise.parallel.mesh import make_mesh
from slicewise.parallel.sharding import precision, shard
from slicewise.runs.folder import RunFolder
from slicewise.spec.axes import MESH_AXES
from slicewise.spec.config import ComputeConfig, Config, ModelConfig
from slicewise.spec.config_file import load_config
from slicewise.spec.errors import InputError
from slicewise.spec.hardware import find_device_kind
from slicewise.storage.checkpoints import Checkpoints


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """`logits` and `generate` are public. The fields are not."""

    weights: Weights
    config: Config
    compute: ComputeConfig
    tokenizer: Tokenizer
    mesh: Mesh

    def logits(self, token_ids: ArrayLike) -> np.ndarray:
        """[batch, length] token ids to [batch, length, vocab] float32 scores."""
        ids, model = np.asarray(token_ids), self.config.model
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError(f"token_ids should be [batch, length] integers, not {ids.shape}")
        self._check_ids(ids)
        if model.positions == "learned" and ids.shape[1] > model.max_positions:
            raise InputError(f"the model has {model.max_positions} positions; give fewer tokens")
        with jax.set_mesh(self.mesh):
            return np.asarray(_logits(self.weights, ids.astype(np.int32), model, self.compute))

    def generate(
        self, prompt: str, *, max_tokens: int = 200, temperature: float = 0.8, seed: int = 0
    ) -> dict[str, Any]:
        """Continue `prompt` to `max_tokens` or the end of a document. Temperature 0 is greedy."""
        if max_tokens < 1 or not 0 <= temperature < math.inf or not 0 <= seed < 2**32:
            raise InputError(
                "sampling needs max_tokens of 1 or more, a temperature of 0 or more, and a seed "
                f"from 0 to 2**32 - 1, not {max_tokens}, {temperature} and {seed}"
            )
        tokenizer, model = self.tokenizer, self.config.model
        given, newline = tokenizer.encode([prompt.encode(errors="replace").decode(), "\n"])
        ids = [*tokenizer.start, *map(int, given)] or [*map(int, newline)] or [0]
        self._check_ids(np.array(ids))
        new, times = [], []
        with jax.set_mesh(self.mesh):
            tokens = sample(
                self.weights,
                ids,
                max_tokens,
                model,
                self.compute,
                context=self.config.data.seq_len,
                vocab_size=tokenizer.size,
                temperature=temperature,
                seed=seed,
            )
            for token in takewhile(lambda token: token not in tokenizer.end, tokens):
                new.append(token)
                times.append(time.perf_counter())
        # The median leaves out compiling, which the first two tokens wait for.
        speed = 1 / float(np.median(np.diff(times[1:]))) if len(times) > 2 else None
        # Decoded after the prompt, since some tokenizers drop a space at the start of a text.
        text = tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]
        mbu = self._bandwidth_used(speed, len(ids) + len(new) // 2) if speed else None
        return {"text": text, "token_ids": new, "tokens_per_second": speed, "mbu": mbu}

    def _check_ids(self, ids: np.ndarray) -> None:
        size = self.config.model.vocab_size
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise InputError(f"token {outside[0]} is outside the model's vocabulary of {size}")

    def _bandwidth_used(self, tokens_per_second: float, cached: int) -> float | None:
        """MBU: the weights and the cache that each token reads, over the peak bandwidth."""
        chip, model = find_device_kind(self.mesh.devices.flat[0].device_kind), self.config.model
        if chip is None:
            return None
        looked_up = {"positions"} | (set() if model.tie_embeddings else {"embedding"})
        read = sum(array.nbytes for path, array in self.weights.items() if path not in looked_up)
        slot = 2 * model.layers * model.kv_heads * model.head_dim
        read += (
            slot * min(cached, self.config.data.seq_len) * jnp.dtype(self.compute.dtype).itemsize
        )
        peak = chip.memory_bandwidth * self.mesh.size / chip.devices_per_chip
        return float(read * tokens_per_second / peak)


def load_model(path: str | os.PathLike[str], dtype: str, devices: int | None = None) -> Model:
    """The newest checkpoint of a run, sharded over the devices at hand."""
    folder = RunFolder(path)
    config, tokenizer = folder.config(), load_tokenizer(folder.tokenizer())
    wanted = load_config(None, {"compute.dtype": dtype}).compute
    checkpoints = Checkpoints(folder.checkpoints) if folder.checkpoints.is_dir() else None
    if not (checkpoints and checkpoints.latest):
        raise InputError(f"{folder.name} has no checkpoint yet; train it until it saves one")
    found = start_devices(devices)
    mesh = make_mesh(dict.fromkeys(MESH_AXES, 1) | {"fsdp": len(found)}, found)
    weights = checkpoints.restore(weights=describe_weights(config.model, mesh))["weights"]
    return Model(weights, config, choose_compute(wanted, found[0]), tokenizer, mesh)


@partial(jax.jit, static_argnames=("model", "compute"))
def _logits(
    weights: Weights, tokens: jax.Array, model: ModelConfig, compute: ComputeConfig
) -> jax.Array:
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    tokens, positions = shard(tokens, "batch", None), shard(positions, "batch", None)
    with precision(compute.dtype):
        hidden, _ = decoder(weights, tokens, positions, jnp.ones_like(tokens), model, compute)
        return loss.logits(hidden, head(weights, model))
