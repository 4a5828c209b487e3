"""The remote scatter as its definition: every rank sees every row and picks its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core.transforms import vary, varying_axes
from jaxaclnn.exchange.transport import Route, Senders, deliverable, overwrite


def scatter(
    route: Route, tree: Any, ranks: jax.Array, slots: jax.Array, into: Any, tiles: None
) -> tuple[Any, Senders]:
    me = lax.axis_index(route.schedule.axis_name)

    def from_everyone(x: jax.Array) -> jax.Array:
        return lax.all_gather(vary(x, varying_axes(me)), route.schedule.axis_name, tiled=True)

    targets = from_everyone(jnp.where(deliverable(route, ranks, slots), ranks, -1))
    slot = jnp.arange(route.slots, dtype=jnp.int32)[:, None]
    claims = (targets == me)[None] & (from_everyone(slots)[None] == slot)
    winner = jnp.where(claims, jnp.arange(len(targets), dtype=jnp.int32)[None], -1)
    winner = winner.max(1, initial=-1)

    def pick(x: jax.Array) -> jax.Array:
        rows = from_everyone(jnp.repeat(x, route.copies, axis=0))
        return jnp.concatenate([rows, jnp.zeros((1, *x.shape[1:]), x.dtype)])[winner]

    source = jnp.divmod(winner, max(route.rows, 1))
    senders = Senders(*(jnp.where(winner < 0, -1, x) for x in source))
    picked = jax.tree.map(pick, tree)
    if into is None:
        return picked, senders
    return jax.tree.map(lambda old, new: overwrite(route, old, senders, new), into, picked), senders
