"""A model's logits and log-probabilities on whole, packed sequences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxaclnn
from jaxaclnn.attention import checks
from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.numerics import reduce_in_order
from jaxaclnn.errors import require
from jaxaclnn.models import decoder, placement
from jaxaclnn.models.adapters import Adapters, checked
from jaxaclnn.models.model import Model

_ROWS_AT_ONCE = 128  # of logits: enough to hide the reading of the head


def logits(
    model: Model, tokens: ArrayInput, cu_seqlens: ArrayInput, *, adapters: Adapters | None = None
) -> jax.Array:
    """The scores of the token that follows each, as float32 [T, vocabulary]; zeros on padding.

    It is pure and differentiable, by the adapters and by float weights. The gradient keeps each
    layer's input and computes the rest again.

    Args:
        tokens: integers [T]: the sequences end to end, and then any padding.
        cu_seqlens: [B + 1] offsets into `tokens`, from 0.
        adapters: from `init_adapters` or `load_adapters`.
    """
    return _scored(_logits, *_checked(model, adapters, tokens, cu_seqlens))


def log_probs(
    model: Model, tokens: ArrayInput, cu_seqlens: ArrayInput, *, adapters: Adapters | None = None
) -> jax.Array:
    """The log-probability of the token that follows each, as float32 [T].

    It is 0 at a sequence's last token and on padding. No [T, vocabulary] array is made, in the
    gradient either. All else is as in `logits`.
    """
    return _scored(_log_probs, *_checked(model, adapters, tokens, cu_seqlens))


def of_tokens(scores: jax.Array, tokens: jax.Array) -> jax.Array:
    """The log-probability of one token in each row of logits."""
    chosen = jnp.take_along_axis(scores, tokens[:, None], 1, mode="clip")[:, 0]
    top = reduce_in_order(jnp.maximum, lax.stop_gradient(scores))
    return chosen - top - jnp.log(reduce_in_order(jnp.add, jnp.exp(scores - top[:, None])))


def _checked(model: Model, adapters: Any, tokens: Any, cu_seqlens: Any) -> tuple[Any, ...]:
    adapters = checked(model, adapters)
    tokens = arguments.whole_indices("tokens", tokens, tokens=None)
    require(len(tokens), "tokens", "none", "at least one")
    offsets = checks.offsets("cu_seqlens", cu_seqlens, len(tokens))
    is_padding = arguments.namespace(offsets).arange(len(tokens), dtype=jnp.int32) >= offsets[-1]
    known = is_padding | ((tokens >= 0) & (tokens < model.config.vocabulary))
    tokens = arguments.expect("tokens", tokens, known, f"ids below {model.config.vocabulary}")
    return model, adapters, tokens, offsets


@jax.jit(static_argnums=0)
def _scored(
    score: Callable[..., jax.Array], model: Model, adapters: Any, tokens: Any, offsets: Any
) -> jax.Array:
    def on_one_rank(model: Model, adapters: Any, tokens: Any, offsets: Any) -> jax.Array:
        positions = jaxaclnn.offsets_to_positions(offsets, len(tokens))
        batch = decoder.Batch(jnp.where(positions < 0, -1, tokens), positions, offsets)
        return score(model, decoder.hidden_states(model, adapters, batch)[0], batch)

    return placement.by_sequences(on_one_rank, model, adapters, tokens, offsets)


def _logits(model: Model, x: jax.Array, batch: decoder.Batch) -> jax.Array:
    return decoder.logits(model, x, batch.offsets[-1])


def _log_probs(model: Model, x: jax.Array, batch: decoder.Batch) -> jax.Array:
    size = min(_ROWS_AT_ONCE, len(x))
    rest = -len(x) % size
    targets = jnp.where(batch.positions > 0, batch.tokens, -1)[1:]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def some_rows(part: tuple[jax.Array, ...]) -> jax.Array:
        rows, targets, start = part
        scores = decoder.logits(model, rows, (batch.offsets[-1] - start).clip(0, size))
        return jnp.where(targets >= 0, of_tokens(scores, targets), 0)

    parts = (
        jnp.pad(x, ((0, rest), (0, 0))).reshape(-1, size, x.shape[1]),
        jnp.pad(targets, (0, rest + 1), constant_values=-1).reshape(-1, size),
        jnp.arange(0, len(x), size, dtype=jnp.int32),
    )
    return lax.map(some_rows, parts).ravel()[: len(x)]
