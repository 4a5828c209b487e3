"""Splits an MX matmul over a mesh, along any of m, n and k. Only k takes communication."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxaclnn.core import sharding
from jaxaclnn.dispatch.layouts import NamedAxes, Shard
from jaxaclnn.dispatch.partitioning import over_devices
from jaxaclnn.errors import require
from jaxaclnn.mx.format import BLOCK, MXArray


def matmul_add(
    function: Callable[..., jax.Array], acc: jax.Array | None, lhs: MXArray, rhs: MXArray
) -> jax.Array:
    """`function(acc, lhs, rhs)` on each device's blocks of quantized operands."""
    (k, m), n = lhs.shape, rhs.shape[1]
    blocks = 1 if k % BLOCK else k // BLOCK
    axes = sharding.spec_of(lhs.elements)[0] or sharding.spec_of(rhs.elements)[0]
    whole = blocks % sharding.shards((lhs, rhs), axes) == 0
    require(whole, "lhs", f"k = {k}, split over {axes}", f"whole blocks of {BLOCK} on each device")
    arrays = {"acc": acc, "lhs": lhs, "rhs": rhs}
    return product(function, arrays, ("k", "m", "n"), {"k": blocks, "m": m, "n": n})


def product(
    function: Callable[..., jax.Array],
    arrays: Mapping[str, Any],
    names: tuple[str, str, str],
    units: Mapping[str, int],
    named: NamedAxes | None = None,
) -> jax.Array:
    """`acc + lhs.T @ rhs` for these three `arrays`, whose k, m and n have these `names`."""
    k, m, n = names
    (acc, lhs, rhs), dimensions = arrays, (f"{m} {n}", f"{k} {m}", f"{k} {n}")

    def on_shard(shard: Shard, **own: Any) -> jax.Array:
        start = own[acc]
        if start is not None and shard.count(k) > 1:  # only one of the partial sums may hold it
            start = jnp.where(shard.index(k) == 0, start, 0)
        return function(start, own[lhs], own[rhs])

    out = jax.ShapeDtypeStruct((arrays[lhs].shape[1], arrays[rhs].shape[1]), jnp.float32)
    listed = dict(zip(arrays, dimensions, strict=True))
    return over_devices(on_shard, arrays, listed, out, dimensions[0], units, named)
