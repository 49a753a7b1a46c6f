import jax
import jax.numpy as jnp
from support import change_kernels, mesh_of

from slicewise.ops import embedding


def test_a_common_tokens_gradient_is_summed_in_float32_on_accelerators(monkeypatch):
    change_kernels(monkeypatch, native_bfloat16=True)
    with jax.set_mesh(mesh_of()):
        ids = jnp.ones((1, 1001), int)
        rows, backward = jax.vjp(lambda t: embedding.look_up(t, ids, "bfloat16"), jnp.ones((2, 1)))
        assert rows.dtype == jnp.bfloat16
        assert backward(rows)[0].tolist() == [[0], [1001]]
