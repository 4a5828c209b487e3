"""Splits an MX matmul as its arrays are split over explicit mesh axes."""

from collections.abc import Callable

import jax
from jax import P, lax

from jaxaclnn import sharding
from jaxaclnn.errors import require
from jaxaclnn.mx.format import BLOCK, MXArray


def on_each_shard(
    function: Callable[..., jax.Array], acc: jax.Array | None, lhs: MXArray, rhs: MXArray
) -> jax.Array:
    """`function(acc, lhs, rhs)` on each device's block. Only a split k takes communication."""
    (lhs_k, m), (rhs_k, n) = sharding.spec_of(lhs.elements), sharding.spec_of(rhs.elements)
    k, rows = lhs_k or rhs_k, lhs.shape[0]
    if acc is not None:
        m, n = (own or other for own, other in zip(sharding.spec_of(acc), (m, n), strict=True))
    if k is not None:
        whole = rows % (BLOCK * sharding.shards((lhs, rhs), k)) == 0
        require(
            whole, "lhs", f"k = {rows}, split over {k}", f"whole blocks of {BLOCK} on each device"
        )

    def on_shard(acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
        if k is None:
            return function(acc, lhs, rhs)
        product = lax.psum(function(None, lhs, rhs), k)
        return product if acc is None else acc + product

    pairs = zip((acc, lhs, rhs), (P(m, n), P(k, m), P(k, n)), strict=True)
    specs = tuple(_for_each_array(x, spec) for x, spec in pairs)
    return sharding.on_each_shard(on_shard, (acc, lhs, rhs), specs, P(m, n))


def _for_each_array(tree: jax.Array | MXArray | None, spec: P) -> object:
    return jax.tree.map(lambda _: spec, tree)
