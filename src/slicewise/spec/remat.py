"""What each `compute.remat` policy keeps of a layer for the backward pass, besides its input."""

_QKV = ("query", "key", "value")

# The default, `matmuls`, keeps every product and the attention's result. It redoes only
# elementwise work, which is as cheap as storing what that gives.
KEPT = {"attention": (*_QKV, "attended", "attention_out"), "qkv": _QKV, "full": ()}
