"""Stacks experts and layers as they are read, and finds the loops that a model's layers make."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxaclnn.models.files import ModelError
from jaxaclnn.moe.checkpoints.stacking import in_own_pages


def concatenated(pieces: Iterable[tuple[str, Any]], size: int, axis: int = 0) -> Any:
    """Named trees, joined along an axis that ends up of this size. One at a time is held apart.

    A leaf that some trees lack is zeros in those, as the offsets of quantized weights must be.
    """
    wholes: dict[int, np.ndarray] = {}
    structures, start = set(), 0
    for name, tree in pieces:
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: x is None)
        structures.add(structure)
        stop = start + leaves[0].shape[axis]
        for index, leaf in ((i, x) for i, x in enumerate(leaves) if x is not None):
            shape = (*leaf.shape[:axis], size, *leaf.shape[axis + 1 :])
            if index not in wholes:
                wholes[index] = in_own_pages(shape, leaf.dtype)
            whole = wholes[index]
            if len(structures) > 1 or (whole.shape, whole.dtype) != (shape, leaf.dtype):
                raise ModelError(f"{name} has another format than the experts before it")
            whole.swapaxes(0, axis)[start:stop] = np.asarray(leaf).swapaxes(0, axis)
        start = stop
    return jax.tree.unflatten(structure, map(wholes.get, range(len(leaves))))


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
