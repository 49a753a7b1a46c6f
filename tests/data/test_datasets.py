from collections import Counter
from itertools import count, islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import span_of

from slicewise.data.datasets import EvalSet, TrainSet
from slicewise.data.order import Mixture, shuffled, splitmix64
from slicewise.data.packing import Span
from slicewise.data.store import Synthetic

lengths = st.lists(st.integers(1, 30), min_size=1, max_size=12)


def numbered(lengths):
    """Documents in which no token repeats."""
    tokens = count()
    return [list(islice(tokens, length)) for length in lengths]


def train_set(documents, seq_len, seed=0):
    return TrainSet([span_of(documents)], Mixture([1]), seq_len, seed)


def predictions(batch):
    return list(zip(batch.tokens[batch.loss_mask], batch.targets[batch.loss_mask], strict=True))


def pairs_within(documents):
    return [pair for document in documents for pair in pairwise(document)]


def test_no_target_crosses_documents_and_positions_restart():
    batch = EvalSet([span_of([[5, 6, 7], [8, 9]])], 6).batch([0])
    assert predictions(batch) == [(5, 6), (6, 7), (8, 9)]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 0]]
    assert batch.segments.tolist() == [[1, 1, 1, 2, 2, 0]]


def test_token_zero_is_not_padding():
    assert predictions(EvalSet([span_of([[4, 0, 0, 9]])], 8).batch([0])) == [(4, 0), (0, 0), (0, 9)]


def test_an_end_token_inside_a_document_is_trained_and_is_no_boundary():
    batch = EvalSet([span_of([[1, 256, 2, 256], [3, 256]])], 6).batch([0])
    assert batch.segments.tolist() == [[1, 1, 1, 1, 2, 2]]
    assert predictions(batch) == [(1, 256), (256, 2), (2, 256), (3, 256)]


def test_a_long_document_is_split_and_not_truncated():
    assert sorted(predictions(train_set(numbered([20]), 8).batch(range(3)))) == list(
        pairwise(range(20))
    )


@given(lengths, st.integers(1, 16), st.integers(1, 7), st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_each_epoch_has_every_token_once_whatever_the_batch_size(
    lengths, seq_len, size, seed, epoch
):
    documents, total = numbered(lengths), sum(lengths)
    spare = total > 1 and total % seq_len == 1  # the last token has no target, and makes no row
    data, rows = train_set(documents, seq_len, seed), -(-total // seq_len) - spare
    batches = [data.batch(range(first, first + size)) for first in range(0, 4 * rows, size)]
    fields = (np.concatenate(f)[epoch * rows :][:rows] for f in zip(*batches, strict=True))
    batch = type(batches[0])(*fields)
    assert sorted(batch.tokens[batch.segments > 0]) == list(range(total - spare))
    assert sorted(predictions(batch)) == pairs_within(documents)

    owner = {token: index for index, document in enumerate(documents) for token in document}
    for tokens, segments, positions in zip(
        batch.tokens, batch.segments, batch.positions, strict=True
    ):
        for segment in set(segments) - {0}:
            own = segments == segment
            assert len({owner[token] for token in tokens[own]}) == 1
            assert positions[own].tolist() == (tokens[own] - tokens[own][0]).tolist()


@given(st.lists(st.integers(1, 300), min_size=8, max_size=20), st.integers(1, 40))
def test_holding_out_loses_no_target_and_shares_none(lengths, seq_len):
    documents = numbered(lengths)
    sides = [EvalSet([span], seq_len) for span in span_of(documents).hold_out()]
    kept, held = (predictions(side.batch(range(side.rows + 2))) for side in sides)
    assert sorted(kept + held) == pairs_within(documents)
    assert len(held) <= max(3, 0.03 * sum(lengths))


@given(st.integers(1, 600), st.integers(0, 2**64 - 1))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))


def test_a_shuffle_spreads_each_row_evenly():
    places = Counter(shuffled(0, 10, splitmix64(key)) for key in range(5000))
    assert all(420 < places[place] < 580 for place in range(10))


def test_each_epoch_and_each_seed_has_its_own_order():
    documents = numbered([1] * 10)
    orders = [
        train_set(documents, 1, seed).batch(range(30)).tokens.reshape(3, 10) for seed in (0, 1)
    ]
    assert len({tuple(order) for order in np.concatenate(orders)}) == 6


def test_the_stored_order_never_changes():
    assert splitmix64(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    spans = [span_of(numbered([9, 14])), span_of([range(100, 112)])]
    batch = TrainSet(spans, Mixture([2, 1]), 4, seed=7).batch(range(18))
    assert batch.tokens[:, 0].tolist() == [
        0,
        100,
        16,
        8,
        104,
        12,
        4,
        108,
        20,
        4,
        106,
        20,
        0,
        110,
        12,
        8,
        102,
        16,
    ]


def test_a_small_mixture_weight_appears_at_its_rate():
    mixture = Mixture([0.9995, 0.0005])
    assert Counter(mixture.pick(example)[0] for example in range(20_000)) == {0: 19_990, 1: 10}


@given(st.lists(st.floats(1e-3, 50), min_size=1, max_size=5))
def test_a_mixture_takes_each_source_in_turn_at_its_rate(weights):
    mixture = Mixture(weights)
    picks = [mixture.pick(example) for example in range(500)]
    for source, weight in enumerate(weights):
        taken = [index for picked, index in picks if picked == source]
        assert taken == list(range(len(taken)))
        assert len(taken) == pytest.approx(500 * weight / sum(weights), abs=len(weights) / 2)


def test_synthetic_draws_from_the_whole_vocabulary():
    data = TrainSet([Span(Synthetic(300), [(0, Synthetic.tokens)])], Mixture([1]), 64, 0)
    batch = data.batch(range(100))
    assert set(batch.tokens.flat) == set(range(300))
    assert batch.loss_mask.all()


@given(st.integers(2, 40), st.integers(2, 9))
def test_every_row_of_a_document_has_a_target(length, seq_len):
    assert train_set(numbered([length]), seq_len).batch(range(60)).loss_mask.any(1).all()
