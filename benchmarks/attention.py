"""Causal attention with 8 heads of 128."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask
from jaxaclnn import chips

HEADS, SIZE = 8, 128
MIXES = {
    "long": [2048, 1024, 517, 300, 129, 61, 17],
    "short": np.random.default_rng(0).integers(16, 113, 64).tolist(),
}


def ours(q: Any, k: Any, v: Any, offsets: Any, **options: Any) -> jax.Array:
    return jaxaclnn.varlen_attention(q, k, v, offsets, is_causal=True, **options)


def segment_masked(q: Any, k: Any, v: Any, offsets: Any) -> jax.Array:
    segment = jnp.searchsorted(offsets, jnp.arange(len(q)), side="right")
    mask = segment[:, None] == segment[None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask[None], is_causal=True)


def with_backward(attend: Callable[..., Any]) -> Callable[..., Any]:
    def both(q: Any, k: Any, v: Any, offsets: Any, d_out: Any) -> Any:
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, offsets), q, k, v)
        return out, pull_back(d_out)

    return both


def timer(
    attend: Callable[..., Any],
    lengths: Sequence[int],
    dtype: str = "float32",
    backward: bool = False,
) -> timing.Timer:
    q, k, v, d_out = jax.random.normal(jax.random.key(0), (4, sum(lengths), HEADS, SIZE), dtype)
    arrays = q, k, v, jnp.asarray(np.cumsum([0, *lengths]))
    if backward:
        return timing.timer(with_backward(attend), *arrays, d_out)
    return timing.timer(attend, *arrays)


def against_peers(ask: Ask | None) -> None:
    torch = "no torch" if ask is None else f"torch {ask('version')} SDPA per sequence"
    timing.heading(f"Attention against jax.nn.dot_product_attention with a segment mask; {torch}")
    for mix, dtype, backward in itertools.product(MIXES, ("float32", "bfloat16"), (False, True)):
        lengths, square = MIXES[mix], jnp.ones((2048, 2048), dtype)
        dense = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
        timers = {
            "ours": timer(ours, lengths, dtype, backward),
            "jax.nn": timer(segment_masked, lengths, dtype, backward),
            "dense": timing.timer(dense, square, square),
        }
        if ask is not None:
            cell = {"lengths": lengths, "dtype": dtype, "backward": backward}
            timers["torch"] = functools.partial(ask, "attention", packed=False, **cell)
            timers["packed"] = functools.partial(ask, "attention", packed=True, **cell)
        seconds = timing.race(timers)
        label = f"{mix}, {dtype}, {'both passes' if backward else 'forward'}"
        if ask is not None:
            timing.speedup(f"{label}: torch", seconds["ours"], seconds["torch"], least=1)
            timing.speedup(f"{label}: torch on packed arrays", seconds["ours"], seconds["packed"])
        timing.speedup(f"{label}: jax.nn", seconds["ours"], seconds["jax.nn"], least=6)
        # Two matmuls over the visible pairs going forward, and five coming back.
        work = sum(n * (n + 1) for n in lengths) * HEADS * SIZE * (7 if backward else 2)
        rate, peak = work / seconds["ours"], 2 * 2048**3 / seconds["dense"]
        detail = f"{rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s"
        timing.line(f"{label}: share of the dense rate", rate / peak, detail)


def scaling() -> None:
    timing.heading("Attention's time follows the visible pairs (float32, forward)")
    seconds = timing.race({n: timer(ours, MIXES["short"] * n) for n in (1, 10)})
    timing.slowdown("time for 640 sequences over 64", seconds[10], seconds[1], most=12)
    windowed = functools.partial(ours, local_window_size=256)
    seconds = timing.race({"window": timer(windowed, [2**14]), "causal": timer(ours, [2**14])})
    label = "a window of 256 against causal, 16k tokens"
    timing.speedup(label, seconds["window"], seconds["causal"], least=10)


def size() -> None:
    timing.heading("Attention at 2^20 tokens in 2,048 sequences, both passes (compiled, not run)")

    def shapes(tokens: int, sequences: int, dtype: str = "float32") -> tuple[Any, ...]:
        x = jax.ShapeDtypeStruct((tokens, HEADS, SIZE), dtype)
        return x, x, x, jax.ShapeDtypeStruct((sequences + 1,), jnp.int32), x

    step = with_backward(ours)
    for dtype in ("float32", "bfloat16"):
        arrays = x, *_ = shapes(2**20, 2048, dtype)
        scratch = jax.jit(step).lower(*arrays).compile().memory_analysis().temp_size_in_bytes
        ratio = scratch / (3 * x.size * x.dtype.itemsize)
        timing.line(f"{dtype}: scratch memory over q, k and v", ratio, "", most=4)
    sizes = {"large": shapes(2**20, 2048), "small": shapes(4096, 8)}
    seconds = timing.race({name: timing.compiler(step, *arrays) for name, arrays in sizes.items()})
    timing.slowdown(
        "compile time over that of 4,096 tokens in 8", seconds["large"], seconds["small"]
    )


def main(ask: Ask | None) -> None:
    chip = chips.traced_for()
    if chip.tpu or chip.is_hopper:  # the kernels have peers and targets of their own
        importlib.import_module(f"benchmarks.attention_{'tpu' if chip.tpu else 'gpu'}").main()
        return
    against_peers(ask)
    scaling()
    size()
