"""Stacks experts and layers as they are read, and finds the loops that a model's layers make."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxaclnn.models.files import ModelError
from jaxaclnn.moe.checkpoints.stacking import in_own_pages


def stacked(read: Callable[[int], Any], numbers: Sequence[int], what: str) -> Any:
    """The trees `read(number)` along a new first axis, with only one held apart at a time.

    A leaf that some trees lack is zeros in those, as the offsets of quantized weights must be.
    """
    stacks: dict[int, np.ndarray] = {}
    trees = set()

    def add(place: int, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: x is None)
        trees.add(structure)
        for index, leaf in ((i, x) for i, x in enumerate(leaves) if x is not None):
            if index not in stacks:
                stacks[index] = in_own_pages((len(numbers), *leaf.shape), leaf.dtype)
            stack = stacks[index]
            if len(trees) > 1 or (stack.shape[1:], stack.dtype) != (leaf.shape, leaf.dtype):
                raise ModelError(f"{what} {numbers[0]} and {numbers[place]} differ in their format")
            stack[place] = leaf

    for place, number in enumerate(numbers):
        add(place, read(number))
    structure = trees.pop()
    return jax.tree.unflatten(structure, map(stacks.get, range(structure.num_leaves)))


def loops(kinds: Sequence[Hashable]) -> list[list[range]]:
    """For each loop, the layers of each of its stacks. Each covers as many as a pattern can."""
    found, start = [], 0
    while start < len(kinds):
        rest = kinds[start:]
        period, covered = 1, 1
        for size in range(1, len(rest) // 2 + 1):
            alike = next((i for i, x in enumerate(rest) if x != rest[i % size]), len(rest))
            # The best pattern saves the most layers from being compiled.
            if alike >= 2 * size and alike // size * size - size > covered - period:
                period, covered = size, alike // size * size
        found.append([range(start + i, start + covered, period) for i in range(period)])
        start += covered
    return found
