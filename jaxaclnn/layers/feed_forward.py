"""The two matmuls of each expert and the activation between them, on one device."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxaclnn.core import sharding
from jaxaclnn.core.numerics import offsets_of, operand_type, reduce_in_order, segment_of_rows
from jaxaclnn.core.transforms import STATIC
from jaxaclnn.errors import require
from jaxaclnn.layers import fused
from jaxaclnn.layers.activations import swiglu
from jaxaclnn.layers.biases import bias_rows
from jaxaclnn.layers.problem import Layer
from jaxaclnn.moe.api import checked_operands, finalize_routing, multiply
from jaxaclnn.moe.backends import Implementation, request
from jaxaclnn.moe.low_rank import Weights, matrices_of
from jaxaclnn.moe.packed import Packed
from jaxaclnn.moe.problem import Combine
from jaxaclnn.moe.quantizers import quantize_int8
from jaxaclnn.moe.routing import gather_rows, route
from jaxaclnn.moe.sharded import units

Activation: TypeAlias = Callable[..., jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    ups: tuple[Weights, ...]  # one, or the gate's and the other: of one shape, and quantized or not
    down: Weights
    prefix: str = field(metadata=STATIC)  # of the arguments' names, for errors
    up_biases: tuple[jax.Array, ...] | None = None  # float32 [e, n], one for each of `ups`
    down_bias: jax.Array | None = None  # float32 [e, H]

    @property
    def up(self) -> Weights:
        """The first of `ups`, which stands for both."""
        return self.ups[0]

    @property
    def size(self) -> int:
        return self.up.shape[0]

    @property
    def up_units(self) -> int:
        """Into how many pieces devices can cut the columns of `ups`."""
        return math.gcd(*(units(matrices_of(up))["columns"] for up in self.ups))

    @property
    def down_units(self) -> int:
        """Likewise, the rows of `down`."""
        return units(matrices_of(self.down))["inner"]


class Rows(NamedTuple):
    """Floats, or int8 with a scale for each row."""

    values: jax.Array
    scale: jax.Array | None = None

    def at(self, row_index: jax.Array, implementation: Implementation) -> "Rows":
        gather = functools.partial(gather_rows, row_index=row_index, implementation=implementation)
        return jax.tree.map(gather, self)


def with_down_bias(
    experts: Experts, ids: jax.Array, weights: jax.Array, out: jax.Array
) -> jax.Array:
    """`out` [T, H], plus the weighted bias of each of a token's choices."""
    if experts.down_bias is None:
        return out
    named = (ids >= 0) & (ids < experts.size)
    rows = sharding.unmerged(bias_rows(experts.down_bias, sharding.merged(ids, 2)), ids, 2)
    return out + reduce_in_order(jnp.add, jnp.where(named, weights, 0)[..., None] * rows)


@dataclass(frozen=True)
class FeedForward:
    """What all the experts of a layer have in common."""

    activation: Activation
    dtype: Any  # of the tokens
    implementation: Implementation
    quantize_activations: bool | None = None

    def takes_int8(self, *matrices: Weights) -> bool:
        """Whether the input of each of `matrices` is rounded to int8."""
        elements = {None: ("int4", "int8"), True: ("int4", "int8", "e2m1"), False: ()}
        rounded = elements[self.quantize_activations]
        return all(
            isinstance(x, Packed) and x.element in rounded for x in map(matrices_of, matrices)
        )

    def rows_for(self, rows: Rows, *matrices: Weights) -> Rows:
        """`rows` as int8 if all of `matrices` take them so, and otherwise as floats."""
        if self.takes_int8(*matrices):
            return Rows(*quantize_int8(rows.values)) if rows.scale is None else rows
        if rows.scale is None:
            return rows
        return Rows((rows.values.astype(jnp.float32) * rows.scale[:, None]).astype(self.dtype))

    def routed(
        self,
        experts: Experts,
        x: jax.Array,
        ids: jax.Array,
        weights: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> jax.Array:
        """[T, H]: the weighted sum of each token's choices."""
        call = Layer(x, ids, weights, experts.ups, experts.down)
        plain = self.activation is swiglu and experts.up_biases is None
        plain &= self.takes_int8(*experts.ups, experts.down)
        own = dtype if experts.down_bias is None else jnp.float32
        if plain and (plan := fused.plan_for(self.implementation, call, own)):
            out = fused.run(plan, own, call)
        else:
            out = self._through(experts, x, ids, weights)
        return with_down_bias(experts, ids, weights, out).astype(dtype)

    def in_steps(self, layer: Layer) -> jax.Array:
        return self._through(Experts(layer.ups, layer.down, ""), layer.x, layer.ids, layer.weights)

    def _through(
        self, experts: Experts, x: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> jax.Array:
        sizes, row_index, row_weights = route(ids, weights, num_experts=experts.size)
        rows = self.rows_for(Rows(x), *experts.ups).at(row_index, self.implementation)
        hidden = self.hidden(experts, rows, sizes)
        return self.combined(hidden, experts.down, sizes, row_index, len(x), row_weights)

    def with_shared(
        self, shared: Experts | None, x: jax.Array, ids: jax.Array, out: jax.Array
    ) -> jax.Array:
        """`out`, plus each shared expert's result on the tokens that are no padding."""
        if shared is None:
            return out
        live = (ids != -1).any(1, keepdims=True)
        tokens = self.rows_for(Rows(jnp.where(live, x, 0)), *shared.ups)
        rows = jax.tree.map(lambda part: jnp.concatenate([part] * shared.size), tokens)
        results = self.results(shared, rows, jnp.full(shared.size, len(x), jnp.int32))
        for term in results.reshape(shared.size, *out.shape):
            out += jnp.where(live, term, 0)
        return out

    def hidden(self, experts: Experts, rows: Rows, sizes: jax.Array) -> Rows:
        """The input of `experts.down`, for rows sorted by expert."""
        products = [self._multiply(self.rows_for(rows, up), up, sizes) for up in experts.ups]
        return self.activated(experts, products, _expert_of_rows(sizes, rows))

    def activated(self, experts: Experts, products: Sequence[jax.Array], ids: jax.Array) -> Rows:
        """Likewise, from the products with `experts.ups` of rows whose experts are `ids`."""
        if experts.up_biases is not None:
            pairs = zip(products, experts.up_biases, strict=True)
            products = [product + bias_rows(bias, ids) for product, bias in pairs]
        hidden, down = self.activation(*products), experts.down
        fits = down.shape[1] == hidden.shape[-1]
        expected = f"[experts, {hidden.shape[-1]}, width], to take the activation's result"
        require(fits, f"{experts.prefix}down", f"shape {down.shape}", expected)
        hidden = hidden if self.takes_int8(down) else hidden.astype(operand_type(self.dtype))
        return self.rows_for(Rows(hidden), down)

    def results(self, experts: Experts, rows: Rows, sizes: jax.Array) -> jax.Array:
        """A float32 row for each of `rows`; zeros past the last group."""
        out = self._multiply(self.hidden(experts, rows, sizes), experts.down, sizes)
        if experts.down_bias is None:
            return out
        return out + bias_rows(experts.down_bias, _expert_of_rows(sizes, rows))

    def captured(self, experts: Experts, hidden: Any) -> list[Any]:
        """The traced arrays that the activation closes over, when it is given `hidden`."""
        traced = jax.make_jaxpr(lambda rows: self.activation(*rows))([hidden] * len(experts.ups))
        return [value for value in traced.consts if isinstance(value, jax.core.Tracer)]

    def combined(
        self,
        rows: Rows,
        weights: Weights,
        sizes: jax.Array,
        row_index: jax.Array,
        num_rows: int,
        row_weights: jax.Array | None = None,
    ) -> jax.Array:
        asked = request("grouped_matmul_finalize_routing", self.implementation)
        operands = checked_operands(rows.values, weights, sizes, rows.scale)
        return finalize_routing(asked, *operands, Combine(row_index, row_weights, num_rows), None)

    def _multiply(self, rows: Rows, weights: Weights, sizes: jax.Array) -> jax.Array:
        """It reports nothing, since `checkify` fails on a check in one rank's branch."""
        operands = checked_operands(rows.values, weights, sizes, rows.scale)
        return multiply(request("grouped_matmul", self.implementation), *operands)


def _expert_of_rows(sizes: jax.Array, rows: Rows) -> jax.Array:
    count = len(rows.values)
    return segment_of_rows(offsets_of(sizes, count), count)
