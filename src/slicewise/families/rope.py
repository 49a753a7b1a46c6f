"""RoPE's fields: `rope_parameters` in transformers 5, `rope_theta` and `rope_scaling` in 4."""

from slicewise.families.family import Json
from slicewise.spec.errors import InputError
from slicewise.spec.model import ModelConfig, RopeScaling, yarn_magnitude

_FACTOR = {"factor": "factor"}
_ORIGINAL = _FACTOR | {"original_positions": "original_max_position_embeddings"}
_FIELDS = {
    "none": {},
    "linear": _FACTOR,
    "llama3": _ORIGINAL | {"slow_turns": "low_freq_factor", "fast_turns": "high_freq_factor"},
    "yarn": _ORIGINAL
    | {"slow_turns": "beta_slow", "fast_turns": "beta_fast"}
    | {"truncate": "truncate", "attention_factor": "attention_factor"},
}
_ALSO_KNOWN = {"rope_type", "type", "rope_theta", "mscale", "mscale_all_dim", "finetuned"}
_KNOWN = _ALSO_KNOWN.union(*(fields.values() for fields in _FIELDS.values()))


def read_rope(config: Json) -> Json:
    new = config.get("rope_parameters") or {}
    given = config.get("rope_scaling") or new
    theta = given.get("rope_theta") or new.get("rope_theta") or config["rope_theta"]
    return {"rope_theta": theta, "rope_scaling": read_scaling(given, config)}


def read_scaling(given: Json, config: Json) -> Json:
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind != "default" and kind not in _FIELDS:
        raise InputError(f"the RoPE type {kind} is not supported, only linear, llama3 and yarn")
    for key, value in given.items():
        if key not in _KNOWN and value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise InputError(f"RoPE's {key}={value} is not supported")
    if kind == "default":
        return {}
    positions = config["max_position_embeddings"]
    given = {"original_max_position_embeddings": positions} | given
    if outer := config.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = outer
    keys = {ours: given.get(theirs) for ours, theirs in _FIELDS[kind].items()}
    if kind == "yarn":
        keys["factor"] = factor = keys["factor"] or positions / keys["original_positions"]
        if not keys["attention_factor"] and given.get("mscale") and given.get("mscale_all_dim"):
            top, bottom = (yarn_magnitude(factor, given[k]) for k in ("mscale", "mscale_all_dim"))
            keys["attention_factor"] = top / bottom
    elif missing := [_FIELDS[kind][key] for key, value in keys.items() if value is None]:
        raise InputError(f"RoPE of type {kind} needs {missing[0]}")
    return {"type": kind} | {key: value for key, value in keys.items() if value is not None}


def write_rope(model: ModelConfig) -> Json:
    scaling = write_scaling(model.rope_scaling)
    return {
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling if model.rope_scaling.type != "none" else None,
        "rope_parameters": scaling | {"rope_theta": model.rope_theta},
    }


def write_scaling(scaling: RopeScaling) -> Json:
    fields = {theirs: getattr(scaling, ours) for ours, theirs in _FIELDS[scaling.type].items()}
    if fields.get("truncate"):
        del fields["truncate"]  # the default, and unknown to transformers 4
    return {"rope_type": scaling.type.replace("none", "default")} | fields
