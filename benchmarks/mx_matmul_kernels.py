"""Times the MX matmul's kernel on a real TPU or Hopper GPU, with a sweep over its tiles."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxaclnn
from benchmarks import timing
from benchmarks.mx_matmul import K, M, bare_dot

CALLS = 20


class Platform(NamedTuple):
    """What to measure on one kind of chip."""

    backend: str
    sweep: Sequence[Any]
    peer: Callable[..., jax.Array]  # JAX's own kernel: takes a setting, acc, a [m, k] and b [k, n]
    peer_settings: Sequence[Any]
    target: float | None  # our speed over that of the bfloat16 dot


def tpu_peer(tiles: tuple[int, int, int], acc: Any, a: Any, b: Any) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.matmul import matmul

    return acc + matmul(a, b, block_shape=tiles[:2], block_k=tiles[2]).astype(acc.dtype)


def gpu_peer(setting: tuple[int, int, str], acc: Any, a: Any, b: Any) -> jax.Array:
    """`setting` is a warpgroup's tile, and the axis along which two of them lie."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper

    rows, columns, axis = setting
    config = hopper.TuningConfig(
        rows, columns, 64, 4, 32, grid_tile_width=8, wg_dimension=hopper.MatmulDimension[axis]
    )
    return hopper.matmul(a, b, acc, config)


TPU = Platform(
    "pallas_tpu",
    # All within the 64 MiB of VMEM of a v5p or 7x.
    [jaxaclnn.TpuMXTiles(*x) for x in itertools.product([512, 1024], [1024, 2048], [512, 768])],
    tpu_peer,
    [(1024, 1024, 512), (512, 1024, 1024)],  # larger ones overflow the VMEM that it asks for
    None,
)
GPU = Platform(
    "pallas_gpu",
    [jaxaclnn.GpuMXTiles(*x) for x in itertools.product([128, 256], [64, 128], [3, 4, 5])],
    gpu_peer,
    [(128, 128, "M"), (128, 128, "N"), (128, 64, "N")],
    1,
)


def repeated(function: Callable[..., jax.Array], acc: Any, *operands: Any) -> jax.Array:
    """Many calls in one program, since starting a program takes as long as one of them."""

    def call(_: Any, acc: jax.Array) -> jax.Array:
        # Or XLA would take the product once, ahead of the loop.
        return function(*lax.optimization_barrier((acc, *operands)))

    return lax.fori_loop(0, CALLS, call, acc)


def entrants(platform: Platform, k: int, m: int) -> dict[Any, tuple[Any, ...]]:
    """Each entrant's function, followed by its arguments."""
    a, b = jax.random.normal(jax.random.key(0), (2, k, m), jnp.bfloat16)
    acc, padded = jnp.zeros((m, m)), a.at[-k // 8 :].set(0)
    lhs, rhs, with_zeros = map(jaxaclnn.mx_quantize, (a, b, padded))

    def ours(implementation: Any, lhs: Any = lhs) -> tuple[Any, ...]:
        add = functools.partial(jaxaclnn.mx_matmul_add, implementation=implementation)
        return add, acc, lhs, rhs

    calls = {name: ours(name) for name in (None, platform.backend, "xla", *platform.sweep)}
    calls |= {"zeros": ours(platform.backend, with_zeros), "dot": (bare_dot, acc, a, b)}
    for setting in platform.peer_settings:
        calls[setting] = functools.partial(platform.peer, setting), acc, a.T, b
    return {name: (functools.partial(repeated, f), *arrays) for name, (f, *arrays) in calls.items()}


def main(platform: Platform, k: int = K, m: int = M) -> None:
    timing.heading(f"MXFP8 matmul plus add on {platform.backend}, k {k}, m = n = {m}")
    timers = {name: timing.timer(*call) for name, call in entrants(platform, k, m).items()}
    seconds = {name: total / CALLS for name, total in timing.race(timers).items()}

    def compare(label: str, ours: Any, theirs: Any, least: float | None = None) -> None:
        detail = f"{seconds[ours] * 1e6:.0f} us, {2e-12 * k * m * m / seconds[ours]:.0f} TFLOP/s"
        timing.line(label, seconds[theirs] / seconds[ours], detail, least=least)

    kernel, best = platform.backend, min(platform.peer_settings, key=seconds.__getitem__)
    compare("the default, against a bare bfloat16 dot", None, "dot", platform.target)
    compare("the default, against our XLA back end", None, "xla")
    compare("the kernel, against that dot", kernel, "dot")
    compare("the kernel, against JAX's in bfloat16 at its best tiles", kernel, best)
    compare("with an eighth of the rows zero, against none", "zeros", kernel)
    for tiles in sorted(platform.sweep, key=seconds.__getitem__):
        compare(f"{tiles}", tiles, kernel)
