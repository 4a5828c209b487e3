"""Paragraphs and packed batches."""

import itertools

import numpy as np
import pytest

from jaxaclnn.demo import batches, text

pytestmark = pytest.mark.extended

PLAIN = "One line,\n  and the next.\n\nCafé — two.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("gap", ["\n\n", "\n\n\n\n", "  \n \t\n\xa0\n  "])
def test_files_as_people_save_them(tmp_path, encoding, newline, gap):
    saved = (gap + PLAIN.replace("\n\n", gap) + gap).replace("\n", newline)
    (tmp_path / "text").write_bytes(saved.encode(encoding))
    assert text.read(tmp_path / "text") == ["One line,\n  and the next.", "Café — two."]


def test_held_out_text_is_not_trained_on():
    training, held_out = text.python_docs()
    assert len(training) > 10 * len(held_out) > 0 and not set(training) & set(held_out)


def sequences_in(batch):
    return [batch.tokens[a:b].tolist() for a, b in itertools.pairwise(batch.offsets) if a < b]


def test_serving_keeps_sequences_whole(rng):
    sequences = [rng.integers(0, 99, n).tolist() for n in (3, 40, 2, 17, 9, 16)]
    packed = batches.for_serving(sequences, 20)
    assert sorted(s for batch in packed for s in sequences_in(batch)) == sorted(sequences)
    assert len({(len(batch.tokens), len(batch.offsets)) for batch in packed}) == 1


@pytest.mark.parametrize("count", [2, 3, 50])
def test_some_of_any_text_is_held_out(count):
    training, held_out = text.with_held_out([f"paragraph {n:02}" for n in range(count)] * 2)
    assert len(held_out) == -(-count // 10) and len({*training, *held_out}) == count
    assert len(training) + len(held_out) == count


def test_predictions_stay_inside_a_sequence():
    batch = batches.pack([[5, 6, 7], [8, 9]], rows=6, slots=3)
    assert batch.predicts.tolist() == [True, True, False, True, False, False]
    assert batches.predictions(batch.offsets) == 3
    assert batch.offsets.tolist() == [0, 3, 5, 5]


def test_training_has_no_padding_and_loses_no_token():
    sequences = [list(range(a, b)) for a, b in itertools.pairwise([0, 3, 20, 21, 32])]
    epoch = list(itertools.islice(batches.for_training(sequences, 8), 4))
    assert [batch.offsets[-1] for batch in epoch] == [8] * 4
    assert sorted(np.concatenate([batch.tokens for batch in epoch])) == list(range(32))
