"""The published formats of quantized experts, at their models' sizes, as shapes to compile for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from jaxaclnn import Fp4Weights, Fp8Weights, Int4Weights, Int8Weights, grouped_matmul


class Experts(NamedTuple):
    count: int
    k: int
    n: int


EXPERTS = {
    "gpt-oss up": Experts(128, 2880, 5760),
    "gpt-oss down": Experts(128, 2880, 2880),
    "DeepSeek-V3 up": Experts(256, 7168, 4096),
    "DeepSeek-V3 down": Experts(256, 2048, 7168),
}
ROWS = {"decoding": 1, "prefill": 256}  # of an expert, on average


class Format(NamedTuple):
    kind: Any
    scale_type: Any
    group_size: int | None  # None for a single group
    has_third: bool = False  # offsets, or FP4's factors

    def shapes(self, experts: Experts) -> Any:
        e, k, n = experts
        stored = {Int8Weights: jnp.int8, Fp8Weights: jnp.uint8}.get(self.kind)
        elements = Shape((e, k, n), stored) if stored else Shape((e, k, -(-n // 8)), jnp.int32)
        scale = Shape((e, -(-k // (self.group_size or k)), n), self.scale_type)
        third = Shape((e, 1, n), jnp.float32) if self.kind is Fp4Weights else scale
        return self.kind(elements, scale, *[third] * self.has_third)


FORMATS = {
    "MXFP4": Format(Fp4Weights, jnp.float8_e8m0fnu, 32),
    "NVFP4": Format(Fp4Weights, jnp.float8_e4m3fn, 16, True),
    "FP8 in blocks": Format(Fp8Weights, jnp.float32, 128),
    "FP8 in blocks, E8M0 scales": Format(Fp8Weights, jnp.float8_e8m0fnu, 128),
    "FP8 in blocks, float16 scales": Format(Fp8Weights, jnp.float16, 128),
    "FP8 by channel": Format(Fp8Weights, jnp.bfloat16, None),
    "int4 in groups of 32": Format(Int4Weights, jnp.float32, 32),
    "int4 in groups of 64, with offsets": Format(Int4Weights, jnp.float32, 64, True),
    "int4 by channel": Format(Int4Weights, jnp.float32, None),
    "int8 by channel": Format(Int8Weights, jnp.float32, None),
}


def product(
    weights: Any, m: int, transposed: bool = False, implementation: Any = None
) -> tuple[Callable[..., Any], Any, Any, Any]:
    """A function of `m` bfloat16 rows, and its arguments. Transposed, it is their gradient."""
    e, k, n = weights.shape

    def forward(x: Any, weights: Any, sizes: Any) -> Any:
        return grouped_matmul(x, weights, sizes, implementation=implementation)

    def backward(d_out: Any, weights: Any, sizes: Any) -> Any:
        x = jnp.zeros((m, k), jnp.bfloat16)
        return jax.vjp(lambda x: forward(x, weights, sizes), x)[1](d_out)[0]

    rows = Shape((m, n), jnp.float32) if transposed else Shape((m, k), jnp.bfloat16)
    return backward if transposed else forward, rows, weights, Shape((e,), jnp.int32)
