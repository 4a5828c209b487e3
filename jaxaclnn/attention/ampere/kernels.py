"""The three kernels: the order of a step's waits and products."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.attention.ampere import pipeline
from jaxaclnn.attention.ampere.pipeline import Kernel, Place, Share
from jaxaclnn.attention.ampere.tiles import WIDTH_MULTIPLE, AmpereAttentionTiles
from jaxaclnn.attention.formula.scores import Rows, Scoring
from jaxaclnn.attention.gpu import backward as gradients
from jaxaclnn.attention.gpu import blocks, passes
from jaxaclnn.attention.gpu import forward as softmax
from jaxaclnn.attention.gpu.blocks import PERIOD, along_rows
from jaxaclnn.attention.gpu.jobs import Arrays, Side
from jaxaclnn.core.numerics import padded_to, round_up

_PARTNERS = {"key": "query", "value": "d_out", "query": "key", "d_out": "value"}


@dataclass(frozen=True)
class _Kernels:
    tiles: AmpereAttentionTiles
    scoring: Scoring
    heads: int
    group: int

    def sums_jointly(self, depth: int, width: int) -> bool:
        summed = round_up(depth, WIDTH_MULTIPLE) + round_up(width, WIDTH_MULTIPLE)
        return summed <= (128 if self.tiles.key_gradients[0] == 128 else passes.WIDEST_JOINT_SUM)

    def matrix(self, x: jax.Array) -> jax.Array:
        """A head is copied in pieces of 16 bytes."""
        return padded_to(x, 8)

    def forward(self, rows: Side, inputs: Arrays, outputs: Arrays) -> Arrays:
        compute = functools.partial(_forward, self.scoring)
        streams = ["key"], ["value", "key_word"]
        kernel = Kernel("forward", ["query"], *streams, self.tiles.forward, compute)
        return pipeline.run(kernel, rows, inputs, outputs, self.tiles.interpret)

    def query_gradient(self, rows: Side, inputs: Arrays, outputs: Arrays) -> Arrays:
        def compute(share: Share) -> None:
            gradients.query_gradient(self.scoring, share, _Walk(share))

        matrices = ["query", "d_out"], ["value"], ["key", "key_word"]
        kernel = Kernel("backward_query", *matrices, self.tiles.query_gradient, compute)
        return pipeline.run(kernel, rows, inputs, outputs, self.tiles.interpret)

    def key_gradients(self, keys: Side, inputs: Arrays, outputs: Arrays) -> Arrays:
        def compute(share: Share) -> None:
            gradients.key_gradients(self.scoring, share, _Walk(share))

        vectors = [name for name in gradients.ROW_VECTORS if name != "offset"]
        matrices = ["key"], ["query"], ["d_out", *vectors]
        if "key" in outputs:
            matrices = ["key", "value"], ["d_out", "offset"], ["query", *vectors]
        name = "_".join(["backward", *outputs])
        kernel = Kernel(name, *matrices, self.tiles.key_gradients, compute)
        return pipeline.run(kernel, keys, inputs, outputs, self.tiles.interpret)


def _forward(scoring: Scoring, share: Share) -> None:
    has_dropout = "key_word" in share.inputs
    key_word: Any = functools.partial(share.streamed_vector, "key_word") if has_dropout else None

    def edges() -> list[jax.Array]:
        return [share.vector("start"), share.vector("stop")]

    def step(place: Place, carry: Any) -> Any:
        out, top, total = carry
        share.await_early(place)
        dots = share.dots(blocks.zeros(*share.shape), "query", "key")
        share.release_early(place)
        first, mask = share.start_of(place), edges() if place.masked else None
        own = {name: share.vector(name) for name in Rows._fields[2:] if name in share.inputs}
        state = softmax.weigh(
            scoring, Rows(None, None, **own), dots, first, top, total, mask, key_word
        )
        out *= along_rows(state.decay, out.shape[1])
        weights = share.fence(state.weights.astype(share.inputs["value"].dtype))
        return share.add_product(out, weights, "value"), state.top, state.total

    (start, stop), count = edges(), share.entries.size
    total = along_rows(softmax.spoiled(share, share.matrix("query"), stop > start), PERIOD)
    carry = blocks.zeros(count, share.width("value")), blocks.row_constant(count, -jnp.inf), total
    softmax.store(scoring, share, *share.fold(step, carry))


@dataclass
class _Step:
    """Of a backward kernel."""

    share: Share
    place: Place
    first: jax.Array

    def vector(self, name: str) -> jax.Array | None:
        return self.share.streamed_vector(name)

    def products(self, offset: Callable[[], Any] | None) -> tuple[jax.Array, Any]:
        share, zeros = self.share, blocks.zeros(*self.share.shape)
        early, late = share.kernel.early[0], share.kernel.late[0]
        share.await_early(self.place)
        first = share.dots(zeros if offset is None else offset(), _PARTNERS[early], early)
        share.fence()
        if self._needs_early_again:
            share.await_late()
        else:
            share.release_early(self.place)
        if offset is None:
            return first, None
        dots = share.dots(zeros, _PARTNERS[late], late)
        share.fence()
        return dots, first

    def add(self, sums: Arrays, terms: Mapping[str, tuple[jax.Array, str]]) -> dict[str, Any]:
        share = self.share
        narrow = {name: x.astype(share.inputs[rhs].dtype) for name, (x, rhs) in terms.items()}
        if len(terms) > 1:  # both are narrowed first, which frees their registers
            narrow = share.fence(narrow)

        def with_matrix(matrix: str) -> dict[str, Any]:
            own = [name for name in terms if terms[name][1] == matrix]
            return {name: share.add_product(sums[name], narrow[name], matrix) for name in own}

        found = with_matrix(share.kernel.early[0])
        if self._needs_early_again:
            share.release_early(self.place)
            share.fence()
        return found | with_matrix(share.kernel.late[0])

    @property
    def _needs_early_again(self) -> bool:
        """The cotangent is in the values' gradient, and dropout reads its offsets twice."""
        return self.share.kernel.early[0] == "d_out"


@dataclass(frozen=True)
class _Walk:
    share: Share

    def width(self, name: str) -> int:
        return self.share.width(name)

    def fold(self, body: Callable[[Any, bool, Any], Any], sums: Any) -> Any:
        def step(place: Place, sums: Any) -> Any:
            return body(_Step(self.share, place, self.share.start_of(place)), place.masked, sums)

        return self.share.fold(step, sums)


forward = functools.partial(passes.forward, _Kernels)
backward = functools.partial(passes.backward, _Kernels)
