"""A chat's examples against transformers, and a long chat's against rendering every prompt."""

import random
import tracemalloc

import pytest
from chat_support import (
    ALTERNATING,
    CALLS,
    HEADERS,
    LAST_REASONING,
    PLAIN,
    answer,
    call,
    chat_tokenizer,
    encoded,
    message,
    shown_chat,
    user,
)

from slicewise import InputError
from slicewise.data import turns
from slicewise.data.chat_encoder import marker_tokens
from slicewise.data.rendering import Render
from slicewise.data.template import Renderer

NUMBERED = PLAIN.replace("<end>", "{{ loop.index }}<end>")  # a turn depends on all before it


def examples_of(template, messages):
    """In this process, where a test can watch."""
    tokenizer = chat_tokenizer(template)
    renderer = Renderer(template, tokenizer.special_tokens, marker_tokens(tokenizer), "2025-01-01")
    return [(text, sorted(spans)) for text, spans in renderer.examples(messages, {}, 0, None)]


def random_chat(exchanges, seed=0, tools=False, reasoning=0.0):
    """Its texts repeat, so that a turn can't be found by its words."""
    generator, messages = random.Random(seed), []
    for _ in range(exchanges):
        messages.append(user(generator.choice(["ok", " and so ", ""])))
        while True:
            thought = {"reasoning_content": "R"} if generator.random() < reasoning else {}
            messages.append(answer("ok", weight=int(generator.random() < 0.9), **thought))
            if not tools or generator.random() < 0.4:
                break
            messages.append(message("tool", "ok"))
    return messages


@pytest.mark.slow
def test_tokens_and_answers_are_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    template = CALLS.replace("{{ bos_token }}", "{{ bos_token }}{{ effort }}")
    tokenizer = chat_tokenizer(template)
    calling = answer("", tool_calls=[call({"port": "Lübeck"})])
    chat = [message("system", "S"), user(" Q "), calling, message("tool", "4"), answer("日本")]
    tools = [{"type": "function", "function": {"name": "tide"}}]
    row = {"messages": chat, "tools": tools, "chat_template_kwargs": {"effort": "high"}}
    ours = encoded(tokenizer, [row])

    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.model, bos_token="<s>")

    def ids(count, **options):
        options |= {"chat_template": template, "effort": "high", "return_dict": False}
        return theirs.apply_chat_template(chat[:count], tools, **options)

    answers = [range(len(ids(n, add_generation_prompt=True)), len(ids(n + 1))) for n in (2, 4)]
    assert ours.ids.tolist() == ids(5)
    assert ours.loss_mask.nonzero()[0].tolist() == [*answers[0], *answers[1]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("template", "options"),
    [
        (CALLS, {"tools": True}),
        (HEADERS, {"tools": True}),
        (ALTERNATING, {}),
        (NUMBERED, {}),
        (LAST_REASONING, {"tools": True, "reasoning": 0.1}),
    ],
    ids=["calls", "headers", "alternating", "numbered", "reasoning"],
)
def test_rendering_a_turn_with_its_neighbours_changes_nothing(template, options, seed, monkeypatch):
    chat = random_chat(20, seed, **options)
    monkeypatch.setattr(turns, "_SHORT", len(chat))
    expected = examples_of(template, chat)
    monkeypatch.setattr(turns, "_SHORT", 3)
    assert examples_of(template, chat) == expected


@pytest.mark.parametrize("template", [CALLS, HEADERS, ALTERNATING], ids=["a", "b", "c"])
def test_the_messages_that_are_rendered_grow_linearly(template, monkeypatch):
    counts, render = [], Render.__call__

    def counting(self, messages, generation_prompt=False):
        counts.append(len(messages))
        return render(self, messages, generation_prompt)

    monkeypatch.setattr(Render, "__call__", counting)
    chat = random_chat(1000, tools=template != ALTERNATING)
    [(_, spans)] = examples_of(template, chat)
    assert len(spans) == sum(one.get("weight", 0) for one in chat)
    assert sum(counts) < 20 * len(chat)  # every prompt in full would be a thousand times


def test_two_thousand_exchanges_take_memory_in_proportion_to_their_tokens():
    chat = [turn for n in range(2000) for turn in (user(f"Q{n}"), answer(f"A{n}"))]
    tokenizer = chat_tokenizer(PLAIN)
    tracemalloc.start()
    try:
        tokens = encoded(tokenizer, [{"messages": chat}])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    trained = tokenizer.model.decode(
        tokens.ids[tokens.loss_mask].tolist(), skip_special_tokens=False
    )
    assert trained == "".join(f"A{n}<end>" for n in range(2000))
    assert peak < 500 * len(tokens.ids)  # a mask for each answer would be 2,000 bytes a token


def test_a_long_chat_that_needs_an_example_for_each_turn_is_refused():
    chat = [user("word " * 4000), answer(reasoning_content="R")] * 50
    with pytest.raises(InputError, match=r"line 1: .* limit of 16 MiB .* split it into shorter"):
        shown_chat(LAST_REASONING, *chat)
