"""Whole rows: pairs in the layouts that people have, and rows with all of their columns."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_support import answer, message, user
from posttraining_support import pairs, write_model, write_rows
from support import no_progress

from slicewise import InputError
from slicewise.data.batch import Packing
from slicewise.data.inspection import rows_of
from slicewise.extend import RecordFormat, Rendered, register_objective
from slicewise.intake.request import new_request
from slicewise.intake.with_data import with_data, with_tokenizer
from slicewise.training.data_report import data_facts
from slicewise.training.pairs import PairBatches

CHAT = ["<go>user:Q<end><go>assistant:«Yes<end>»", "<go>user:Q<end><go>assistant:«No<end>»"]


def data_of(rows, *keys):
    name = rows if isinstance(rows, str) else write_rows("rows.jsonl", rows)
    keys = ["objective.name=dpo", f"model.load={write_model()}", f"data.train={name}", *keys]
    return with_data(*with_tokenizer(new_request(None, keys)), no_progress)[1]


def shown(rows, *keys):
    (row,) = rows_of(data_of(rows if isinstance(rows, str) else [rows] * 2, *keys), 1, [0])
    return ["".join(f"«{text}»" if on else text for text, on in side.runs) for side in row]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "Yes", "rejected": "No"},
        {"instruction": "Q", "input": "", "output": "Maybe", "Chosen": "Yes", "Rejected": "No"},
        {"prompt": [user()], "chosen": [answer("Yes")], "rejected": [answer("No")]},
        {"chosen": [user(), answer("Yes")], "rejected": [user(), answer("No")]},
        {"chosen": [user() | {"id": 1}, answer("Yes")], "rejected": [user(), answer("No")]},
        {"prompt": "Q", "chosen": [user(), answer("Yes")], "rejected": [user(), answer("No")]},
        {"prompt": [user()], "chosen": [user(), answer("Yes")], "rejected": [user(), answer("No")]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_every_layout_and_format_gives_the_same_pair(row):
    pq.write_table(pa.Table.from_pylist([row] * 2), "rows.parquet")
    with open("rows.csv", "w", encoding="utf-8-sig", newline="") as file:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in row.values()]
        csv.writer(file, delimiter=";").writerows([row, cells, cells])
    assert shown(row) == shown("rows.parquet") == shown("rows.csv") == CHAT


def test_texts_with_their_prompt_in_them_get_no_template_and_an_answer_may_be_empty():
    assert shown({"chosen": "Q A: yes", "rejected": "Q A: no"}) == [
        "Q A:« yes</s>»",
        "Q A:« no</s>»",
    ]
    empty = {"question": "Q", "system": "S", "chosen": "Yes", "rejected": ""}
    assert shown(empty)[1] == "<go>system:S<end><go>user:Q<end><go>assistant:«<end>»"


@pytest.mark.parametrize(
    ("row", "keys", "cause"),
    [
        ({"prompt": "Q", "chosen": "A"}, "", "line 1: there is no field 'rejected'.*dpo needs"),
        ({"ask": "Q", "chosen": "A", "rejected": "B"}, "", "no prompt.*set data.prompt_field"),
        ({"prompt": "Q", "chosen": "A", "rejected": None}, "", "line 1: 'rejected' is None"),
        ({"chosen": [user("a"), answer()], "rejected": [user("b"), answer()]}, "", "different m"),
        ({"prompt": "", "chosen": "The A", "rejected": "The B"}, "", "line 1: its prompt is empty"),
        ({"chosen": [user(), answer()], "rejected": [user()]}, "", "rejected does not go on"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "", "all rows .* the same answer"),
        (pairs()[0], "data.seq_len=8", "line 1: the example has .*Set data.seq_len="),
        (pairs()[0], "data.train=synthetic", "synthetic data has no fields; dpo needs"),
        (pairs()[0], "objective.name=lm", "set objective.name=dpo, or .*data.field=chosen"),
    ],
)
def test_rows_that_are_no_pairs_are_refused_with_their_place(row, keys, cause):
    with pytest.raises(InputError, match=cause):
        data_of([row] * 2, *keys.split())


def test_ties_and_long_pairs_are_left_out_and_counted_and_the_rest_come_once_in_an_epoch():
    rows = [{"prompt": f"{n}", "chosen": "Y", "rejected": "N"} for n in range(40)]
    rows[3]["rejected"] = "Y"
    rows[5] |= {"chosen": "x" * 50 + "Y", "rejected": "x" * 50 + "N"}  # the same, if cut short
    data = data_of(rows, "data.seq_len=32", "data.overlong=trim", "data.batch_size=2")
    trained, held = data.train_set(1).read(range(68)), data.eval_set(1).records()
    first, second, held = ([one.place for one in x] for x in (trained[:34], trained[34:], held))
    assert data.config.steps == 17 and first != second and sorted(first) == sorted(second)
    assert sorted(int(one.split()[-1]) - 1 for one in first + held) == sorted({*range(40)} - {3, 5})
    facts = data_facts(data, 1)["Examples"]
    assert "1 more have the same answer" in facts and "1 are longer" in facts


def test_pairs_share_a_row_and_a_prompt_and_only_answers_are_targets():
    turns = [answer("1"), message("tool", "reply"), answer("2")]
    rows = [{"prompt": [user("long " * 9)], "chosen": turns, "rejected": [answer("3")]}] * 3
    data = data_of(rows, "data.batch_size=2")
    source = PairBatches(data.config, data.train_set(1).read, None)
    source.packing = Packing(together=2, shares=True)
    batch, _, answers, _ = source.read([0, 1], None)
    end = data.mixtures.sources.tokenizer.model.token_to_id("<end>")
    for number in range(4):
        expected = [ord("3"), end] if number % 2 else [ord("1"), end, ord("2"), end]
        assert batch.targets[batch.loss_mask & (answers == number)].tolist() == expected
    assert np.count_nonzero(batch.tokens[batch.segments > 0] == ord("g")) == 9


def test_a_plugin_gets_every_column_of_a_row():
    class Questions(RecordFormat):
        keeps_columns = True

        def fields(self):
            return ["question"], []

        def render(self, row):
            return [Rendered(row["question"], ())]

    register_objective("own", print, records=Questions)
    row = {"question": "Né?", "tests": [1.5, 2], "more": {"a": "日"}}
    pq.write_table(pa.Table.from_pylist([row] * 2), "rows.parquet")
    (record,) = data_of("rows.parquet", "objective.name=own").eval_set(1).records()
    assert record.columns == row and record.sequences[0][0].tolist() == [*"Né?".encode()]
