"""A warpgroup's products by wgmma, which run on while it does other work."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.hopper.tiles import SHARE


def during_dots(lhs: Any, rhs: Any, body: Callable[[Any], Any]) -> Any:
    """Starts `lhs @ rhs.T`, and returns `body` of its accumulator.

    `ptxas` saves the zeroing of the accumulator only if no other wgmma is running.
    """

    def start(accumulator: Any) -> Any:
        plgpu.wgmma(accumulator, lhs, rhs.transpose((1, 0)))
        return body(accumulator)

    return pl.run_scoped(start, plgpu.ACC((SHARE, rhs.shape[0]), jnp.float32))


def finished(accumulator: Any, *, later: int = 0) -> jax.Array:
    """The accumulator's value, while the `later` wgmmas started after its own may run on."""
    # The compiler sees no link between the wait and the registers, and could read them earlier.
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(accumulator, wait_n=later))


def add_products(*terms: tuple[jax.Array, Any, Any]) -> list[jax.Array]:
    """`total + lhs @ rhs` for each (total, lhs, rhs). On return no wgmma is running."""
    narrowed = [x if x.dtype == rhs.dtype else x.astype(rhs.dtype) for _, x, rhs in terms]

    def body(accumulators: list[Any]) -> None:
        for accumulator, lhs, (_, _, rhs) in zip(accumulators, narrowed, terms, strict=True):
            plgpu.wgmma(accumulator, lhs, rhs)

    return pl.run_state(body)([plgpu.ACC.init(total) for total, _, _ in terms])
