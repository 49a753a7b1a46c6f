"""The attention block."""

from slicewise.model.layer import Hidden, Layer


def attention(x: Hidden, layer: Layer) -> Hidden:
    model = layer.model
    q, k, v = layer.linear(x, "query", "key", "value")
    if model.qk_norm == "full":
        q, k = layer.norm(q, "query_norm"), layer.norm(k, "key_norm")
    q, k, v = (y.reshape(*y.shape[:2], -1, model.head_dim) for y in (q, k, v))
    if model.qk_norm == "head":
        q, k = layer.norm(q, "query_norm"), layer.norm(k, "key_norm")
    attended = layer.attend(layer.rotate(q), layer.rotate(k), v)
    return layer.linear(attended.reshape(*x.shape[:2], -1), "attention_out")[0]
