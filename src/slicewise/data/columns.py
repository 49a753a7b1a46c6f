"""The columns that chat formats have beside a row's prompt and answer."""

from typing import Any

from slicewise.data.chat import MEDIA, is_trained, parsed
from slicewise.data.readers import Row
from slicewise.data.rendering import SYSTEM_ROLES, Message
from slicewise.spec.config_file import without_nulls
from slicewise.spec.errors import InputError

_SYSTEM = ("system", "system_prompt", "system_message")
_WEIGHTS = ("weight", "loss_weight", "sample_weight", "train", "trainable", "loss_mask", "kto_tag")
_VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs")
_PROMPTS = ("instruction", "input", "context", "history", "prompt")
COLUMNS = (*_SYSTEM, *_WEIGHTS, *_VARIABLES, *_PROMPTS, *MEDIA, "label")


def other_columns(row: Row, fields: list[str]) -> Row:
    """Those that hold something. A tf.Example's strings are bytes."""
    found = {name: row[name] for name in COLUMNS if name in row and name not in fields}
    found = {name: value for name, value in found.items() if value not in (None, "", b"", [], {})}
    if media := [name for name in MEDIA if name in found]:
        raise InputError(
            f"the model reads only text; remove {media[0]!r}, or the rows that have it"
        )
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in found.items()}


def is_wanted(columns: Row) -> bool:
    if str(columns.get("label")).strip().lower() == "false":
        raise InputError(
            "label is false, which in KTO's format marks an answer to avoid; remove such rows, "
            "or the column if it means something else"
        )
    return is_trained({name: columns[name] for name in _WEIGHTS if name in columns})


def whole_prompt(prompt: str, field: str | None, columns: Row) -> str:
    """Alpaca's instruction has an input after it, and Dolly's a context."""
    if field == "instruction":
        before, after = [], [_text("input", columns), _text("context", columns)]
    elif field in ("input", "context") and not prompt.startswith(_text("instruction", columns)):
        before, after = [_text("instruction", columns)], []
    else:
        return prompt
    return "\n\n".join(text for text in (*before, prompt, *after) if text.strip()) or prompt


def opening(messages: list[Message], columns: Row) -> list[Message]:
    """The system prompt and LLaMA-Factory's earlier exchanges, unless the messages repeat them."""
    if not columns:
        return []
    if "prompt" in columns and all(one["role"] != "user" for one in messages):
        raise InputError("the question is in 'prompt'; set data.prompt_field=prompt")
    found = []
    instructions = "".join(one["content"] for one in messages if one["role"] in SYSTEM_ROLES)
    for text in dict.fromkeys(_text(name, columns) for name in _SYSTEM):
        if text.strip() not in instructions:
            found.append({"role": "system", "content": text})
    history = parsed(columns.get("history", []))
    if not isinstance(history, list) or not all(_is_exchange(one) for one in history):
        raise InputError("history should be a list of [question, answer] pairs; or rename it")
    texts = [one["content"] for one in messages if one["role"] not in SYSTEM_ROLES]
    earlier = [text for exchange in history for text in exchange]
    if texts[:-1][: len(earlier)] != earlier:
        for question, answer in history:
            found.append({"role": "user", "content": question})
            found.append({"role": "assistant", "content": answer})
    return found


def template_variables(columns: Row) -> dict[str, Any]:
    """A row's template arguments, tools and documents. Data sets often hold these as JSON text."""
    kwargs = parsed(columns.get("chat_template_kwargs")) or {}
    if not isinstance(kwargs, dict) or kwargs.keys() & {"messages", "add_generation_prompt"}:
        raise InputError(
            'chat_template_kwargs should be an object such as {"enable_thinking": false}, '
            "without messages or add_generation_prompt"
        )
    variables = without_nulls(kwargs)
    functions = [{"type": "function", "function": one} for one in _list("functions", columns)]
    for name, more in (("tools", functions), ("documents", [])):
        items = _list(name, columns)
        items = items + [one for one in _list(name, variables) + more if one not in items]
        variables[name] = items or None
    return without_nulls(variables)


def _list(name: str, columns: Row) -> list[Any]:
    value = parsed(columns.get(name)) or []
    if not isinstance(value, list):
        raise InputError(f"{name} should be a list of JSON objects")
    return value


def _text(name: str, columns: Row) -> str:
    if not isinstance(value := columns.get(name, ""), str):
        raise InputError(f"{name!r} is {value!r:.40}; make it text, or rename the column")
    return value


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list) and [type(text) for text in value] == [str, str]
