"""The config as a JSON Schema, for editors and for the manual's reference."""

from typing import Any

from slicewise.spec.config import Config


def config_schema() -> dict[str, Any]:
    """A key may also be null, or be written with dots."""
    schema = Config.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section["patternProperties"] = {r"\.": {}}
        section["properties"] = {name: _key(one) for name, one in section["properties"].items()}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _key(one: dict[str, Any]) -> dict[str, Any]:
    kind = {name: one[name] for name in one if name not in ("title", "default", "description")}
    kinds = [each for each in one.get("anyOf", [kind]) if each != {"type": "null"}]
    key: dict[str, Any] = {"anyOf": [*kinds, {"type": "null"}]}
    if meaning := " ".join(one.get("description", "").split()):
        key["description"] = meaning
    if "default" in one and "$ref" not in one and "By default" not in meaning:
        key["default"] = one["default"]
    return key
