"""The checked description of an MX matmul, which every back end takes."""

from typing import Any, NamedTuple, Protocol

import jax

from jaxaclnn.mx.format import MXArray


class Problem(NamedTuple):
    """`acc + lhs.T @ rhs`, with the blocks of both operands along axis 0."""

    acc: jax.Array | None  # float32 [m, n]; None stands for zeros
    lhs: MXArray  # [k, m]
    rhs: MXArray  # [k, n]


# Tensor cores round each sum toward zero, which costs 5e-6 over so many rows of one sign. Longer
# sums are taken in parts, which are added in ordinary float32.
TENSOR_CORE_ROWS = 4096

FIELDS = frozenset({"acc", "lhs", "rhs"})


class Forward(Protocol):
    def __call__(self, problem: Problem, tiles: Any) -> jax.Array: ...
