"""The MX matmul on aclnnQuantBatchMatmulInplaceAdd, which takes any size."""

import jax
import jax.numpy as jnp

from jaxaclnn.ascend import calls, plugin
from jaxaclnn.dispatch import Backend
from jaxaclnn.mx.format import MXArray

BACKEND = Backend(__name__, veto=lambda *call: plugin.obstacle(plugin.MX_MATMUL))


def matmul_add(acc: jax.Array | None, lhs: MXArray, rhs: MXArray) -> jax.Array:
    if acc is None:
        acc = jnp.zeros((lhs.shape[1], rhs.shape[1]), jnp.float32)
    return calls.mx_matmul(lhs.elements, rhs.elements, _pairs(lhs), _pairs(rhs), acc)


def _pairs(x: MXArray) -> jax.Array:
    """[ceil(k / 64), columns, 2]. An unused slot gets 0, as from CANN's quantizer."""
    codes = jnp.pad(x.scales, ((0, len(x.scales) % 2), (0, 0)))
    return codes.reshape(-1, 2, codes.shape[1]).swapaxes(1, 2)
