"""Sequences of tokens, packed end to end."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Tokens = list[int]


class Batch(NamedTuple):
    """Arrays of T rows. Only the shapes are compiled in, so lengths can change freely."""

    tokens: Any
    offsets: Any  # [sequences + 1], as `varlen_attention` takes them; unused ones are empty

    @property
    def predicts(self) -> np.ndarray:
        """Which rows have a next token."""
        rows = np.arange(1, len(self.tokens) + 1)
        return (rows < self.offsets[-1]) & ~np.isin(rows, self.offsets)


def pack(sequences: Sequence[Tokens], rows: int, slots: int) -> Batch:
    """A batch of `rows` tokens with room for `slots` sequences."""
    batch = Batch(np.zeros(rows, np.int32), np.zeros(slots + 1, np.int32))
    start = 0
    for slot, sequence in enumerate(sequences):
        stop = start + len(sequence)
        batch.tokens[start:stop] = sequence
        batch.offsets[slot + 1 :] = start = stop
    return batch


def for_serving(sequences: Sequence[Tokens], rows: int) -> list[Batch]:
    """Whole sequences, spread evenly over batches of one shape with about `rows` tokens."""
    longest_first = sorted(sequences, key=len, reverse=True)
    rows = max(rows, len(longest_first[0]))
    groups: list[list[Tokens]] = [[] for _ in range(-(-sum(map(len, sequences)) // rows))]
    loads = np.zeros(len(groups), int)
    for sequence in longest_first:
        lightest = loads.argmin()
        groups[lightest].append(sequence)
        loads[lightest] += len(sequence)
    slots = max(map(len, groups))
    return [pack(group, loads.max(), slots) for group in groups]


def for_training(sequences: Sequence[Tokens], rows: int) -> Iterator[Batch]:
    """Endless batches with no padding: a sequence that does not fit goes on in the next."""
    shuffler = random.Random(0)
    epochs = (shuffler.sample(sequences, len(sequences)) for _ in itertools.count())
    group: list[Tokens] = []
    room = rows
    for sequence in itertools.chain.from_iterable(epochs):
        while sequence:
            group.append(sequence[:room])
            sequence, room = sequence[room:], room - len(group[-1])
            if room == 0:
                yield pack(group, rows, slots=rows)
                group, room = [], rows


def empty_like(batch: Batch) -> Batch:
    return pack([], len(batch.tokens), len(batch.offsets) - 1)


def stack(batches: Sequence[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*batches, strict=True)))


def predictions(offsets: Any) -> Any:
    """How many tokens of one batch or of stacked ones have a next, as a float of at least 1."""
    lengths = offsets[..., 1:] - offsets[..., :-1]
    return (lengths - 1).clip(0).sum().clip(1).astype(np.float32)
