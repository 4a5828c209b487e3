"""What the kernels' trials cost: the first time, and in every later process."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from benchmarks import timing
from benchmarks.peers import Ask
from jaxaclnn import precompile
from jaxaclnn.dispatch.trials import admission, trial, verdicts

_FIRST_SECONDS, _STORED_SECONDS, _LAYERS = 2.0, 0.005, 24
_TOKENS, _WIDTH, _INNER, _EXPERTS, _TOP = 4096, 2048, 768, 64, 8


def _floats(*shape: int) -> Shape:
    return Shape(shape, jnp.bfloat16)


def _integers(*shape: int) -> Shape:
    return Shape(shape, jnp.int32)


def _attend(implementation: str | None, q: Any, k: Any, v: Any, offsets: Any) -> Any:
    return jaxaclnn.varlen_attention(
        q, k, v, offsets, is_causal=True, implementation=implementation
    )


def _calls() -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    def gradient(function: Callable[..., Any], *by: int) -> Callable[..., Any]:
        return jax.grad(lambda *arrays: function(*arrays).astype(jnp.float32).sum(), by)

    def int4(k: int, n: int) -> Any:
        parts: Any = _integers(_EXPERTS, k, n // 8), Shape((_EXPERTS, k // 128, n), jnp.float32)
        return jaxaclnn.Int4Weights(*parts)

    qkv = [_floats(_TOKENS, heads, 128) for heads in (32, 8, 8)]
    yield "attention", gradient(functools.partial(_attend, None), 0, 1, 2), (*qkv, _integers(9))
    pool, paging = _floats(512, 16, 8, 128), (_integers(8, 64), _integers(9), _integers(8))
    yield "paged attention", jaxaclnn.paged_attention, (_floats(8, 32, 128), pool, pool, *paging)
    tokens = _floats(_TOKENS, _WIDTH), _integers(_TOKENS, _TOP), _floats(_TOKENS, _TOP)
    matrices = (_WIDTH, 2 * _INNER), (_INNER, _WIDTH)
    yield "W4A8 layer", jaxaclnn.expert_layer, (*tokens, *(int4(*x) for x in matrices))
    floats = (*tokens, *(_floats(_EXPERTS, *x) for x in matrices))
    yield "bfloat16 layer", gradient(jaxaclnn.expert_layer, 0, 3, 4), floats


def _seconds_in(owner: Any, name: str, function: Callable[..., Any], *shapes: Any) -> list[float]:
    """Of each call of `owner.name` while `function` is traced, as if by a new process."""
    usual, seconds = getattr(owner, name), []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = usual(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    jax.clear_caches()
    verdicts._version.cache_clear()
    with mock.patch.object(owner, name, timed), mock.patch.object(verdicts, "_known", {}):
        jax.eval_shape(function, *shapes)
    return seconds


def _against(label: str, seconds: float, target: float, detail: str) -> None:
    timing.line(label, seconds / target, detail, most=1)


def main(ask: Ask | None) -> None:
    precompile.load()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(verdicts, "cache_directory", lambda: Path(folder)),
    ):
        timing.heading(f"A call's slowest first trial, over {_FIRST_SECONDS:g} s")
        for name, function, shapes in _calls():
            seconds = _seconds_in(trial, "hold", function, *shapes) or [0]
            detail = f"{max(seconds):.2f} s; {len(seconds)} in {sum(seconds):.2f} s"
            _against(name, max(seconds), _FIRST_SECONDS, detail)

        timing.heading(f"A process's slowest stored verdict, over {_STORED_SECONDS * 1e3:g} ms")
        for name, function, shapes in _calls():
            runs = [_seconds_in(admission.Pending, "admits", function, *shapes) for _ in range(7)]
            slowest, total = (statistics.median(map(x, runs)) for x in (max, sum))
            detail = f"{slowest * 1e3:.1f} ms; {len(runs[0])} in {total * 1e3:.1f} ms"
            _against(name, slowest, _STORED_SECONDS, detail)

        timing.heading("Counts")
        _count_trials()
        _count_instructions()


def _count_trials() -> None:
    def trials_of(layers: int, size: int) -> int:
        def loss(x: jax.Array, offsets: jax.Array) -> jax.Array:
            for _ in range(layers):
                x = _attend(None, x, x, x, offsets)
            return x.astype(jnp.float32).sum()

        shapes = _floats(_TOKENS, 8, size), _integers(9)
        return len(_seconds_in(trial, "hold", jax.grad(loss), *shapes))

    many, one = trials_of(_LAYERS, 64), trials_of(1, 32)
    label = f"trials of {_LAYERS} equal layers, over one layer's"
    timing.line(label, many / max(one, 1), f"{many} over {one}", most=1)


def _count_instructions() -> None:
    shapes = *(_floats(_TOKENS, heads, 128) for heads in (32, 8, 8)), _integers(9)
    (choice,) = jaxaclnn.explain(functools.partial(_attend, None), *shapes)
    default, named = (
        jax.jit(functools.partial(_attend, x)).lower(*shapes).compile().as_text().count(" = ")
        for x in (None, choice.backend)
    )
    label = f"instructions with a verdict, over {choice.backend!r} by name"
    timing.line(label, default / named, f"{default} over {named}", most=1)
