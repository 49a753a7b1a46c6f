"""Rewards as TRL calls them, the built-in ones, and the rows that they are given."""

import asyncio
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from grpo_support import write_rows
from support import no_progress

from slicewise import InputError
from slicewise.extend import register_reward
from slicewise.intake.request import new_request
from slicewise.intake.with_data import with_data, with_tokenizer
from slicewise.spec.answers import exact_match, same_last_number
from slicewise.spec.grpo import GrpoOptions
from slicewise.training.advantages import advantages
from slicewise.training.rewards import Answered, score


def scored(groups, **options):
    """Of (completions, columns) pairs."""
    answered = [[Answered("Q", text, [1], row) for text in texts] for texts, row in groups]
    return score(answered, GrpoOptions(**options))


@pytest.mark.parametrize(
    ("text", "answer", "same"),
    [
        ("It costs $1,250.00.", "3 x 5 = <<3*5=15>>15\n#### 1,250", True),
        ("12, or maybe 13", 12, False),
        ("1,2,3", "3", True),
        ("from 5-3", 3, True),
        ("x = -3", 3, False),
        ("a loss of -$4", -4.0, True),
        ("about .5", "0.50", True),
        ("none", 0, False),
    ],
)
def test_the_last_number_is_compared_by_its_value(text, answer, same):
    assert same_last_number(text, answer) is same


def test_an_exact_match_ignores_only_the_space_around_it():
    assert exact_match(" 72\n", "48 + 24\n#### 72") and exact_match("100", 100.0)
    assert not exact_match("72.", 72) and not exact_match("paris", "Paris")


def test_built_in_rewards_are_weighted_and_pass_over_rows_with_no_answer():
    chat = [{"role": "assistant", "content": "So\n0"}]
    groups = [(["0", "So\n1", chat], {"gold": 0}), (["0", "So 1", "x"], {})]
    options = {"rewards": "exact_match,last_number,regex", "reward_weights": "1,10,100"}
    scores = scored(groups, **options, answer_field="gold", pattern=r"^So.\d")
    assert scores.totals.tolist() == [[11, 100, 110], [0, 100, 0]] and not scores.failures
    assert np.isnan(scores.parts[1, :, :2]).all()


def test_a_reward_gets_the_columns_that_it_asks_for_and_can_not_change_them():
    seen = []

    def greedy(**given):
        seen.append({name: list(values) for name, values in given.items()})
        given["tests"][0].clear()
        return np.array([1, 2])

    async def picky(completions, tests, completion_ids):
        return [len(tests[0]) + completion_ids[0][0], None]

    register_reward("greedy", greedy)
    register_reward("Picky", picky)
    scores = scored([(["a", "b"], {"tests": [5]})], rewards="greedy,picky")
    assert seen[0].keys() == {"prompts", "completions", "tests"}
    assert scores.totals.tolist() == [[3, 2]]


def test_a_failure_costs_only_its_own_completion():
    results = {"nan": math.nan, "text": "1", "ok": True, "list": [1]}
    register_reward("odd", lambda completions: [results[one] for one in completions])
    register_reward("one", lambda completions: [1.0] * len(completions))
    groups = [(["ok", "nan", "ok"], {}), (["text", "raises", "ok"], {}), (["list"] * 3, {})]
    scores = scored(groups, rewards="one,odd")
    assert (scores.totals == 2).tolist() == [[1, 0, 1], [0, 0, 1], [0, 0, 0]]
    assert [one[:3] for one in scores.failures[:3]] == [(0, 1, "odd"), (1, 0, "odd"), (1, 1, "odd")]
    assert scores.failures[2].cause.startswith(f"KeyError: 'raises' ({__file__}")
    register_reward("short", lambda completions: [])
    assert "a number for each" in scored(groups, rewards="short").failures[0].cause


def test_an_async_reward_keeps_its_loop_works_in_a_notebook_and_may_exit():
    loops = set()

    async def judge(completions):
        loops.add(asyncio.get_running_loop())
        return [1 if one == "ok" else sys.exit(3) for one in completions]

    async def notebook():
        return scored([(["ok", "exit()"], {})], rewards="judge")

    register_reward("judge", judge)
    scores = asyncio.run(notebook())
    assert scores.totals[0, 0] == 1 and len(loops) == 1
    assert [one.cause.split(",")[0] for one in scores.failures] == [f"SystemExit: 3 ({__file__}"]


def test_equal_or_missing_rewards_have_no_advantage():
    rewards = np.array([[0.1, 0.1, 0.1], [math.nan, 1, 3], [math.nan, math.nan, 2]])
    size = 1 / (2**0.5 + 1e-4)
    assert advantages(rewards, "group").tolist() == [[0, 0, 0], [0, -size, size], [0, 0, 0]]


def records_of(path, *keys):
    own = ["objective.name=grpo", "objective.rewards=exact_match", "objective.max_tokens=8"]
    request = new_request(None, [*own, f"data.train={path}", f"data.eval=./{path}", *keys])
    request, tokenizer = with_tokenizer(request)
    records = with_data(request, tokenizer, no_progress)[1].eval_set(1).records()
    return [(tokenizer.decode(one.sequences[0][0].tolist()), one.columns) for one in records]


def test_prompts_are_texts_or_chats_in_any_format_with_all_their_columns():
    Path("sums.csv").write_text("Question;answer\n1+1?;2\n2+2?;4\n")
    assert records_of("sums.csv")[1] == ("2+2?", {"prompt": "2+2?", "answer": "4"})
    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"ask": chat, "label": False}, {"ask": "Hi", "system": "Be brief"}]
    first, second = records_of(write_rows(rows), "data.field=ask", "data.chat_template=simple")
    assert first == ("User:\nHi\n\nAssistant:\n", rows[0] | {"prompt": chat})
    assert second[0] == "System:\nBe brief\n\n" + first[0] and second[1]["prompt"] == "Hi"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": " "}, "its prompt is empty"),
        ({"prompt": [{"role": "assistant", "content": "4"}]}, "its prompt ends with the assistant"),
        ({"text": "Hi"}, "there is no field .* set data.prompt_field"),
        ({"prompt": "x" * 30}, ".*with its 8 new ones, past the limit of data.seq_len=32"),
    ],
)
def test_a_row_with_no_usable_prompt_is_refused_with_its_line(row, words):
    with pytest.raises(InputError, match=f"line 2: {words}"):
        records_of(write_rows([{"prompt": "Hi"}, row]), "data.seq_len=32")
