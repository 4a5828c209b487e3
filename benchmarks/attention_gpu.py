"""Times attention's kernels on a real GPU, against cuDNN and JAX's own, and sweeps tiles."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from jaxaclnn.dispatch import chips

Attend = Callable[..., jax.Array]  # takes q, k, v and one more array, for the lengths


class Setup(NamedTuple):
    """What to measure. All batches have as many tokens, so one compile of ours serves them all."""

    batches: dict[str, Sequence[int]]
    targets: dict[str, float]  # TFLOP/s of the causal forward pass
    heads: int = 16
    size: int = 128
    calls: int = 20
    ours: str = "pallas_gpu"
    tiles: type = jaxaclnn.GpuAttentionTiles
    padded: str = "cudnn"
    # JAX's kernel: a warpgroup's rows, the keys of a step, and the stages.
    peer_tiles: Sequence[tuple[int, int, int]] = ((64, 128, 2), (64, 64, 2), (64, 64, 4))
    forward_sweep: Sequence[dict[str, Any]] = (
        {"forward_keys": 64},
        {"forward_keys": 64, "stages": 2},
        {"blocks": 114},
        {"blocks": 264},
    )
    backward_sweep: Sequence[dict[str, Any]] = (
        {"backward_keys": 64},
        {"backward_rows": 32},
        {"stages": 2},
        {"blocks": 264},
    )


# The targets are FlashAttention 3's published figures for an H100.
H100 = Setup(
    batches={
        "1k": [1024] * 16,
        "4k": [4096] * 4,
        "mixed": [4096, 3001, 2500, 2048, 1777, 1024, 803, 517, 300, 129, 111, 61, 17],
    },
    targets={"1k": 420, "4k": 580},
)
# These targets are 85% of FlashAttention 2's there. JAX has no kernel of this kind.
AMPERE = H100._replace(
    targets={"1k": 221, "4k": 271},
    ours="pallas_ampere",
    tiles=jaxaclnn.AmpereAttentionTiles,
    peer_tiles=(),
    forward_sweep=[{"forward": sizes} for sizes in ((128, 32), (128, 64), (64, 64))],
    backward_sweep=({"query_gradient": (64, 64)}, {"key_gradients": (128, 32)}),
)


def ours(implementation: Any, *, causal: bool = True) -> Attend:
    options = {"is_causal": causal, "implementation": implementation}
    return functools.partial(jaxaclnn.varlen_attention, **options)


def padded(implementation: Any, *, even: bool) -> Attend:
    """Batches of equal lengths go without them, which is cuDNN's faster case."""

    def attend(q: Any, k: Any, v: Any, lengths: Any) -> jax.Array:
        cut = {} if even else {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        options = {"is_causal": True, "implementation": implementation}
        return jax.nn.dot_product_attention(q, k, v, **options, **cut)

    return attend


def jax_kernel(tiles: tuple[int, int, int], *, causal: bool = True) -> Attend:
    """It takes float16 and equal lengths only, and has no causal backward pass."""
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    backward = {"block_q_dkv": 64, "block_kv_dkv": 64, "block_q_dq": 64, "block_kv_dq": tiles[1]}
    config = attention_mgpu.TuningConfig(*tiles, causal=causal, compute_wgs_bwd=2, **backward)
    return lambda q, k, v, _: attention_mgpu.attention(q, k, v, config)


def both_passes(attend: Attend) -> Callable[..., Any]:
    def step(q: Any, k: Any, v: Any, lengths: Any) -> Any:
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, lengths), q, k, v)
        return pull_back(out)

    return step


def packed_arrays(setup: Setup, lengths: Sequence[int]) -> tuple[Any, ...]:
    slots = max(map(len, setup.batches.values()))
    offsets = np.cumsum([0, *lengths, *[0] * (slots - len(lengths))], dtype=np.int32)
    return *_random(setup, (sum(lengths),), jnp.bfloat16), jnp.asarray(offsets)


def padded_arrays(setup: Setup, lengths: Sequence[int], dtype: Any) -> tuple[Any, ...]:
    return *_random(setup, (len(lengths), max(lengths)), dtype), jnp.array(lengths, jnp.int32)


def _random(setup: Setup, tokens: tuple[int, ...], dtype: Any) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), 3)
    return [jax.random.normal(key, (*tokens, setup.heads, setup.size), dtype) for key in keys]


def _timer(setup: Setup, function: Any, arrays: Sequence[Any]) -> timing.Timer:
    """Queues many calls of a jitted `function`, since waiting for one takes as long as it runs."""

    def run() -> float:
        start = time.perf_counter()
        for _ in range(setup.calls):
            result = function(*arrays)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / setup.calls

    return run


def _sweep(setup: Setup, changes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    base = setup.tiles(interpret=setup.ours.endswith("interpret"))
    return {f"with {change}": dataclasses.replace(base, **change) for change in changes}


def _measure(setup: Setup, backward: bool) -> None:
    def jitted(attend: Attend) -> Any:
        return jax.jit(both_passes(attend) if backward else attend)

    sweep = _sweep(setup, setup.backward_sweep if backward else setup.forward_sweep)
    own = {name: jitted(ours(tiles)) for name, tiles in {"ours": setup.ours, **sweep}.items()}
    for batch, lengths in setup.batches.items():
        even, arrays = len(set(lengths)) == 1, packed_arrays(setup, lengths)
        timers: dict[Any, timing.Timer] = {n: _timer(setup, f, arrays) for n, f in own.items()}
        arrays = padded_arrays(setup, lengths, jnp.bfloat16)
        timers["padded"] = _timer(setup, jitted(padded(setup.padded, even=even)), arrays)
        peers = setup.peer_tiles if even and not backward else ()
        arrays = padded_arrays(setup, lengths, jnp.float16) if peers else ()
        timers |= {tiles: _timer(setup, jitted(jax_kernel(tiles)), arrays) for tiles in peers}
        seconds = timing.race(timers)

        # FlashAttention's count: half of the square, and five matmuls back for two forward.
        work = sum(n * n for n in lengths) * setup.heads * setup.size * (7 if backward else 2)
        report = functools.partial(_report, batch, work, seconds)
        if not backward and batch in setup.targets:
            seconds["target"] = work / (setup.targets[batch] * 1e12)
            report(f"against {setup.targets[batch]} TFLOP/s", "ours", "target", least=1)
        report(f"against {setup.padded}", "ours", "padded", least=None if even or backward else 1)
        if peers:
            report("against JAX's kernel at its best", "ours", min(peers, key=seconds.__getitem__))
        for name in sorted(sweep, key=seconds.__getitem__):
            report(name, name, "ours")


def _measure_unmasked(setup: Setup) -> None:
    batch, lengths = next(iter(setup.batches.items()))
    calls: dict[Any, Any] = {
        "ours": (ours(setup.ours, causal=False), packed_arrays(setup, lengths))
    }
    arrays = padded_arrays(setup, lengths, jnp.float16)
    calls |= {tiles: (jax_kernel(tiles, causal=False), arrays) for tiles in setup.peer_tiles}
    timers = {name: _timer(setup, jax.jit(both_passes(f)), x) for name, (f, x) in calls.items()}
    seconds = timing.race(timers)
    work = 14 * sum(n * n for n in lengths) * setup.heads * setup.size
    best = min(setup.peer_tiles, key=seconds.__getitem__)
    _report(batch, work, seconds, "against JAX's kernel at its best", "ours", best)


def _report(
    batch: str,
    work: int,
    seconds: dict[Any, float],
    label: str,
    own: Any,
    other: Any,
    **target: Any,
) -> None:
    detail = f"{seconds[own] * 1e6:.0f} us, {work / seconds[own] / 1e12:.0f} TFLOP/s"
    timing.line(f"{batch}: {label}", seconds[other] / seconds[own], detail, **target)


def main() -> None:
    is_hopper = chips.traced_for().is_hopper
    for setup in (H100, AMPERE) if is_hopper else [AMPERE._replace(targets={})]:
        measure(setup)


def measure(setup: Setup) -> None:
    title = f"Attention on {setup.ours}, {setup.heads} heads of {setup.size}, bfloat16"
    timing.heading(f"{title}, causal, forward")
    _measure(setup, backward=False)
    timing.heading(f"{title}, causal, both passes")
    _measure(setup, backward=True)
    if setup.peer_tiles:
        timing.heading(f"{title}, no mask, both passes")
        _measure_unmasked(setup)
