"""Causal attention with 8 heads of 128, or of 64."""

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
from jaxaclnn.dispatch import chips

HEADS, SIZE = 8, 128
MIXES = {
    "long": [2048, 1024, 517, 300, 129, 61, 17],
    "short": np.random.default_rng(0).integers(16, 113, 64).tolist(),
}


def ours(q: Any, k: Any, v: Any, offsets: Any, **options: Any) -> jax.Array:
    return jaxaclnn.varlen_attention(q, k, v, offsets, is_causal=True, **options)


portable = functools.partial(ours, implementation="xla")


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
    heads: int = HEADS,
    size: int = SIZE,
) -> timing.Timer:
    q, k, v, d_out = jax.random.normal(jax.random.key(0), (4, sum(lengths), heads, size), dtype)
    arrays = q, k, v, jnp.asarray(np.cumsum([0, *lengths]))
    if backward:
        return timing.timer(with_backward(attend), *arrays, d_out)
    return timing.timer(attend, *arrays)


def against_peers(ask: Ask | None) -> None:
    torch = "no torch" if ask is None else f"torch {ask('version')} SDPA per sequence"
    timing.heading(f"Attention against jax.nn.dot_product_attention with a segment mask; {torch}")
    cells = itertools.product((SIZE, 64), MIXES, ("float32", "bfloat16"), (False, True))
    for size, mix, dtype, backward in cells:
        lengths, square = MIXES[mix], jnp.ones((2048, 2048), dtype)
        dense = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
        timers = {
            "ours": timer(ours, lengths, dtype, backward, size=size),
            "jax.nn": timer(segment_masked, lengths, dtype, backward, size=size),
            "xla": timer(portable, lengths, dtype, backward, size=size),
            "dense": timing.timer(dense, square, square),
        }
        if ask is not None:
            cell = {"lengths": lengths, "size": size, "dtype": dtype, "backward": backward}
            timers["torch"] = functools.partial(ask, "attention", packed=False, **cell)
            timers["packed"] = functools.partial(ask, "attention", packed=True, **cell)
        seconds = timing.race(timers)
        label = f"{size}, {mix}, {dtype}, {'both passes' if backward else 'forward'}"
        if ask is not None:
            timing.speedup(f"{label}: torch", seconds["ours"], seconds["torch"], least=1.25)
            timing.speedup(f"{label}: torch on packed arrays", seconds["ours"], seconds["packed"])
        timing.speedup(f"{label}: jax.nn", seconds["ours"], seconds["jax.nn"], least=6)
        timing.speedup(f"{label}: our XLA path", seconds["ours"], seconds["xla"])
        # Two matmuls over the visible pairs going forward, and five coming back.
        work = sum(n * (n + 1) for n in lengths) * HEADS * size * (7 if backward else 2)
        rate, peak = work / seconds["ours"], 2 * 2048**3 / seconds["dense"]
        least = 0.85 if mix == "long" else None
        detail = f"{rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s"
        timing.line(f"{label}: share of the dense rate", rate / peak, detail, least=least)


def scaling() -> None:
    timing.heading("Attention's time follows the visible pairs (float32, forward)")
    seconds = timing.race({n: timer(ours, MIXES["short"] * n) for n in (1, 10)})
    timing.slowdown("time for 640 sequences over 64", seconds[10], seconds[1], most=12)
    windowed = functools.partial(ours, local_window_size=256)
    seconds = timing.race({"window": timer(windowed, [2**14]), "causal": timer(ours, [2**14])})
    label = "a window of 256 against causal, 16k tokens"
    timing.speedup(label, seconds["window"], seconds["causal"], least=10)


def padded_batches() -> None:
    timing.heading("Padded batches cost what their visible pairs do (float32, forward)")

    def rows(length: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), (4, length, HEADS, SIZE))

    def cached(q: Any, k: Any, lengths: Any) -> jax.Array:
        return jaxaclnn.dot_product_attention(q, k, k, key_value_seq_lengths=lengths)

    used = jnp.full(4, 100)
    seconds = timing.race({n: timing.timer(cached, rows(128), rows(n), used) for n in (128, 4096)})
    timing.slowdown("100 keys in a buffer of 4,096 over one of 128", seconds[4096], seconds[128])

    def segmented(x: Any, ids: Any) -> jax.Array:
        return jaxaclnn.dot_product_attention(x, x, x, is_causal=True, segment_ids=ids)

    def packed(x: Any, offsets: Any, window: Any = None) -> jax.Array:
        return ours(x, x, x, offsets, local_window_size=window)

    x, ids = rows(4096), jnp.tile(jnp.arange(4096) // 256, (4, 1))
    flat, whole = x.reshape(-1, HEADS, SIZE), jnp.arange(5) * 4096
    timers = {
        "ids": timing.timer(segmented, x, ids),
        "offsets": timing.timer(packed, flat, jnp.arange(65) * 256),
        "traced": timing.timer(packed, flat, whole, 256),
        "static": timing.timer(functools.partial(packed, window=256), flat, whole),
    }
    seconds = timing.race(timers)
    timing.slowdown("segment ids over offsets, 64 documents", seconds["ids"], seconds["offsets"])
    timing.slowdown(
        "a traced window of 256 over a static one", seconds["traced"], seconds["static"]
    )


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
    label = "compile time over that of 4,096 tokens in 8"
    timing.slowdown(label, seconds["large"], seconds["small"])
    timing.slowdown("compile time of 4,096 tokens over a second", seconds["small"], 1, most=1)


def main(ask: Ask | None) -> None:
    chip = chips.traced_for()
    if chip.is_tpu or chip.is_gpu:  # the kernels have peers and targets of their own
        importlib.import_module(f"benchmarks.attention_{'tpu' if chip.is_tpu else 'gpu'}").main()
        return
    against_peers(ask)
    scaling()
    padded_batches()
    size()
