"""The MX matmul on aclnnQuantBatchMatmulInplaceAdd."""

import jax
import jax.numpy as jnp

from jaxaclnn.ascend import calls
from jaxaclnn.mx.problem import Problem
from jaxaclnn.vendor import scale_pairs


def forward(problem: Problem, tiles: None) -> jax.Array:
    acc, lhs, rhs = problem
    if acc is None:
        acc = jnp.zeros((lhs.shape[1], rhs.shape[1]), jnp.float32)
    scales = scale_pairs.paired(lhs.scales), scale_pairs.paired(rhs.scales)
    return calls.mx_matmul(lhs.elements, rhs.elements, *scales, acc)
