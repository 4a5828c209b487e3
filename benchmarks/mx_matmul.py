"""The MXFP8 matmul at k 4096 and m = n = 2048."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask
from jaxaclnn.dispatch import chips

K, M = 4096, 2048


def shapes(dtype: Any = jnp.float8_e4m3fn) -> tuple[Any, ...]:
    """The benchmark's arguments to `mx_matmul_add`, without their values."""
    parts = jax.ShapeDtypeStruct((K, M), dtype), jax.ShapeDtypeStruct((K // 32, M), jnp.uint8)
    operand = jaxaclnn.MXArray(*parts)
    return jax.ShapeDtypeStruct((M, M), jnp.float32), operand, operand


def bare_dot(acc: Any, a: Any, b: Any) -> jax.Array:
    return acc + jnp.einsum("km,kn->mn", a, b, preferred_element_type=jnp.float32)


def scaled_matmul(acc: Any, a: Any, b: Any, a_scales: Any, b_scales: Any) -> jax.Array:
    return acc + jax.nn.scaled_matmul(a[None], b[None], a_scales[None], b_scales[None])[0]


def scaled_dot(acc: Any, a: Any, b: Any, a_scales: Any, b_scales: Any) -> jax.Array:
    return acc + jax.lax.scaled_dot(
        a,
        b,
        lhs_scale=a_scales,
        rhs_scale=b_scales,
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=jnp.float32,
    )


def main(ask: Ask | None) -> None:
    chip = chips.traced_for()
    if chip.is_tpu or chip.is_hopper:  # the kernels have peers and targets of their own
        kernels = importlib.import_module("benchmarks.mx_matmul_kernels")
        kernels.main(kernels.TPU if chip.is_tpu else kernels.GPU)
        return
    timing.heading("MXFP8 matmul plus add, k 4096, m = n = 2048")
    a, b = jax.random.normal(jax.random.key(0), (2, K, M), jnp.bfloat16)
    acc, lhs, rhs = jnp.zeros((M, M)), jaxaclnn.mx_quantize(a), jaxaclnn.mx_quantize(b)
    # JAX's scaled products want k last, so they get their operands transposed beforehand.
    k_last = [x.elements.T for x in (lhs, rhs)]
    k_last += [x.scales.T.view(jnp.float8_e8m0fnu) for x in (lhs, rhs)]
    peers = {
        "a bare bfloat16 dot": (timing.timer(bare_dot, acc, a, b), 0.9),
        "jax.nn.scaled_matmul": (timing.timer(scaled_matmul, acc, *k_last), 1),
        "lax.scaled_dot": (timing.timer(scaled_dot, acc, *k_last), 1),
    }
    timers = {name: timer for name, (timer, _) in peers.items()}
    xla = functools.partial(jaxaclnn.mx_matmul_add, implementation="xla")
    timers["xla"] = timing.timer(xla, acc, lhs, rhs)
    seconds = timing.race(timers | {"ours": timing.timer(jaxaclnn.mx_matmul_add, acc, lhs, rhs)})
    for name, (_, target) in peers.items():
        timing.speedup(f"against {name}", seconds["ours"], seconds[name], least=target)
    timing.speedup("against our XLA path", seconds["ours"], seconds["xla"])
