"""Loads a model. Its tensors are matched first, and then read piece by piece into their places."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxaclnn.core import arguments
from jaxaclnn.errors import require
from jaxaclnn.models import checkpoint, matching, matrices, memory, stacks
from jaxaclnn.models.checkpoint import Checkpoint
from jaxaclnn.models.matrices import Module, Unread
from jaxaclnn.models.model import Layer, Model, Projection
from jaxaclnn.models.tensors import STRIP, Stored
from jaxaclnn.moe.checkpoints.layouts import transposed

_CACHE_LINE = 64  # bytes


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    weights: str | None = None,
    dtype: DTypeLike = jnp.float32,
    revision: str | None = None,
) -> Model:
    """Reads a checkpoint from a folder, or else from Hugging Face. Nothing in it is executed.

    Args:
        weights: None keeps the checkpoint's own, packed if they are quantized. "w4a16" rounds
            float experts to int4, and float projections and the output head to int8. "w4a8" also
            rounds the activations to int8 wherever weights take them, and so has no gradient.
        dtype: the activations' type: float32, bfloat16 or float16.
        revision: a branch, a tag or a commit on the hub.

    Raises:
        ModelError: with one line that names what cannot be found, read or run.
    """
    is_name = isinstance(name_or_folder, str | os.PathLike) and name_or_folder != ""
    require(is_name, "name_or_folder", repr(name_or_folder), "a folder, or a name on the hub")
    arguments.one_of("weights", weights, (None, "w4a16", "w4a8"))
    names = [x for known in arguments.FLOATS for x in (known, np.dtype(known).name)]
    require(any(dtype == x for x in names), "dtype", dtype, "float32, bfloat16 or float16")
    require(isinstance(revision, str | None), "revision", repr(revision), "a string or None")
    return read(checkpoint.find(os.fspath(name_or_folder), revision), weights, dtype)


def read(found: Checkpoint, weights: str | None = None, dtype: DTypeLike = jnp.float32) -> Model:
    table, layers, norm, head = matching.matched(found)
    rounds, dtype = weights is not None, np.dtype(dtype)
    has_table = rounds or head.floats is not table  # or else the head's floats serve as it
    unread = [Unread([[head]]), *(x for x in jax.tree.leaves(layers) if isinstance(x, Unread))]
    table_bytes = table.nbytes if has_table else 0
    needed = table_bytes + sum(x.bytes_held(rounds, dtype) for x in unread)
    memory.require_room(needed, "the weights take", "use a smaller or a quantized model")

    total = table_bytes + sum(x.nbytes for x in unread)
    with tqdm(desc="loading", total=total, unit="B", unit_scale=True) as bar:
        reader = _Reader(found.quantization, rounds, dtype, bar.update)
        # The head is first, since a quantized one is read whole, in room that the rest will take.
        output = Projection(jax.device_put(reader.head(head)), ((head.name, head.n),))
        embedding = jax.device_put(reader.table(table)) if has_table else None
        loops = tuple(
            tuple(jax.tree.map(reader.stack, *(layers[i] for i in numbers)) for numbers in loop)
            for loop in stacks.loops([_kind(layer) for layer in layers])
        )
    norm_gain = jax.device_put(norm)
    return Model(found.config, embedding, loops, norm_gain, output, dtype, weights == "w4a8")


def _kind(layer: Layer) -> Hashable:
    """Equal for layers that can be stacked."""
    leaves, structure = jax.tree.flatten(layer)
    return structure, *(x.kind for x in leaves if isinstance(x, Unread))


def _in_int8_by_strips(matrix: np.ndarray) -> Any:
    """A whole projection's float32 scratch would stay in the malloc arena of each XLA thread."""
    n = matrix.shape[2]
    strips = (matrix[..., start : start + STRIP] for start in range(0, n, STRIP))
    return stacks.concatenated((("a strip", matrices.in_int8(x)) for x in strips), n, axis=2)


@dataclass(frozen=True)
class _Reader:
    quantization: Any
    rounds: bool
    dtype: np.dtype
    progress: Callable[[int], Any]

    def stack(self, *leaves: Any) -> Any:
        """From the same leaf of each layer of a stack."""
        first = leaves[0]
        if not isinstance(first, Unread):
            return jax.device_put(np.stack(leaves))
        experts = [modules for leaf in leaves for modules in leaf.experts]
        pieces = ((x[0].name, self.expert(x, first.role, first.heads)) for x in experts)
        whole = stacks.concatenated(pieces, len(experts) * first.heads)
        whole = jax.tree.map(lambda x: x.reshape(len(leaves), -1, *x.shape[1:]), whole)
        return jax.device_put(whole[0] if first.role == "down" else whole)

    def expert(self, modules: list[Module], role: str, heads: int = 1) -> tuple[Any, ...]:
        parts = matrices.joined([x.read(self.quantization) for x in modules])
        self.progress(sum(x.nbytes for x in modules))
        parts = tuple(self.as_held(x, role) for x in parts)
        return parts if heads == 1 else tuple(matrices.by_head(x, heads) for x in parts)

    def table(self, table: Stored) -> np.ndarray:
        pieces = ((table.name, self.narrowed(self.strip(x))) for x in table.strips())
        return stacks.concatenated(pieces, table.shape[0])

    def head(self, head: Module) -> tuple[Any, ...]:
        """A rounded one is padded, so that each row of the matrix starts on a cache line."""
        if not head.floats:
            return self.expert([head], "projection")
        multiple = _CACHE_LINE if self.rounds else 1

        def columns(strip: Stored) -> Any:
            rows = np.pad(self.strip(strip), ((0, -strip.shape[0] % multiple), (0, 0)))
            return head.name, self.as_held(transposed(rows)[None], "projection")

        size = head.n + -head.n % multiple
        return (stacks.concatenated(map(columns, head.floats.strips()), size, axis=2),)

    def strip(self, strip: Stored) -> np.ndarray:
        self.progress(strip.nbytes)
        return strip.read()

    def as_held(self, matrix: Any, role: str) -> Any:
        if role == "router" or not isinstance(matrix, np.ndarray):
            return matrix
        if not self.rounds:
            return self.narrowed(matrix)
        return _in_int8_by_strips(matrix) if role == "projection" else matrices.in_int4(matrix)

    def narrowed(self, floats: np.ndarray) -> np.ndarray:
        """They keep their stored type, which matmuls widen exactly, unless it is the wider."""
        return floats.astype(self.dtype) if floats.itemsize > self.dtype.itemsize else floats
