"""A softmax kept as a maximum and a sum for each row: starting one, sinks, merging, gradients."""

import jax
import jax.numpy as jnp

from jaxaclnn.attention.problem import Operands, Problem, Result
from jaxaclnn.core.transforms import full


def shift_for(row_max: jax.Array) -> jax.Array:
    """What to subtract before exp: the row's maximum, or 0 while the row has seen nothing."""
    return jnp.where(row_max == -jnp.inf, 0, row_max)


def weights(logits: jax.Array, shift: jax.Array) -> jax.Array:
    """exp(logits - shift), finite even where the shift is not these logits' maximum."""
    return jnp.exp(jnp.minimum(logits, shift + 80) - shift)


def reciprocal(row_sum: jax.Array) -> jax.Array:
    """1 / row_sum, or 0 for a row that has seen nothing."""
    empty = row_sum == 0
    return jnp.where(empty, 0, 1 / jnp.where(empty, 1, row_sum))


def log_sum_exp(result: Result) -> jax.Array:
    return result.row_max + jnp.log(result.row_sum)


def sinks_where(live: jax.Array, sinks: jax.Array) -> jax.Array:
    """[N, ...]: each head's sink on the `live` rows, and -inf on those of padding."""
    return jnp.where(live[None], jnp.expand_dims(sinks, range(1, 1 + live.ndim)), -jnp.inf)


def sinks_of_rows(problem: Problem, operands: Operands, total: int) -> jax.Array | None:
    """`sinks_where` for `total` rows of the packed query, if there are sinks."""
    if operands.sinks is None:
        return None
    live = jnp.arange(total, dtype=jnp.int32) < problem.query_offsets[-1]
    return sinks_where(live, operands.sinks)


def with_sink(
    row_max: jax.Array, row_sum: jax.Array, sink: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The maximum and the sum with one more logit, and what that does to the earlier weights."""
    top = jnp.maximum(row_max, sink)
    shift = shift_for(top)
    decay = jnp.exp(row_max - shift)
    return top, row_sum * decay + jnp.exp(sink - shift), decay


def before_any_key(zeros: jax.Array, sinks: jax.Array | None) -> Result:
    """The softmax of rows whose output is still `zeros`. `sinks` broadcast against those rows."""
    row_max, row_sum = (full(zeros.shape[:-1], x, jnp.float32, like=zeros) for x in (-jnp.inf, 0))
    if sinks is not None:
        row_max, row_sum, _ = with_sink(row_max, row_sum, sinks)
    return Result(zeros, row_max, row_sum)


def merged(total: Result, part: Result) -> Result:
    """Adds a finished `part` to a `total` whose output is not yet divided by its row sum."""
    row_max = jnp.maximum(total.row_max, part.row_max)
    shift = shift_for(row_max)
    decay, share = jnp.exp(total.row_max - shift), part.row_sum * jnp.exp(part.row_max - shift)
    out = total.out * decay[..., None] + part.out.astype(jnp.float32) * share[..., None]
    return Result(out, row_max, total.row_sum * decay + share)


def delta(out: jax.Array, d_out: jax.Array, d_lse: jax.Array) -> jax.Array:
    """For each row, the term in `d_logits = weights * (d_weights - delta)`."""
    return (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1) - d_lse


def sink_gradient(
    sinks: jax.Array, result: Result, d_out: jax.Array, d_lse: jax.Array
) -> jax.Array:
    share = weights(sinks[None], shift_for(result.row_max)) * reciprocal(result.row_sum)
    return -(share * jnp.where(result.row_sum == 0, 0, delta(result.out, d_out, d_lse))).sum(0)
