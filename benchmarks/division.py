"""How the CPU kernels would share their work among more threads than this machine may have.

A kernel that is given an array of "loads" cuts its work for so many threads, and deals the jobs out
in their order by its own estimates of their cycles. So these are counts, and not timings.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxaclnn
from benchmarks import timing
from benchmarks.grouped_matmul_calls import group_sizes
from benchmarks.peers import Ask
from jaxaclnn.ffi.cpu.kernels import Kernels, Loaded

THREADS = 8, 32, 128
LEAST_BYTES, MOST_PATH = 64 * 1024, 1.3  # the target holds where each thread has so much to read
HIDDEN, INNER, EXPERTS, TOP, VOCABULARY = 1024, 512, 32, 8, 49216  # Granite 3.1 1B-A400M's
HEADS, KEY_HEADS, SIZE, PAGE_SIZE = 16, 8, 64, 16


class Case(NamedTuple):
    label: str
    bytes_read: int
    run: Callable[[], Any]


def critical_paths(run: Callable[[], Any]) -> list[float]:
    """For each of `THREADS`, the busiest one's cycles over an even share, in `run`'s kernel."""
    loads, loaded = {}, Kernels.loaded

    def watched(kernels: Kernels) -> Loaded:
        path, call = loaded(kernels)

        def with_loads(name: str, inputs: Any, outputs: Any, options: Any) -> Any:
            for threads in THREADS:
                asked = {"loads": jax.ShapeDtypeStruct((threads,), jnp.float32)}
                results = call(name, inputs, outputs | asked, options)
                jax.debug.callback(
                    functools.partial(loads.__setitem__, threads), results.pop("loads")
                )
            return results

        return Loaded(path, with_loads)

    jax.clear_caches()
    with mock.patch.object(Kernels, "loaded", watched):
        run()
        jax.effects_barrier()
    jax.clear_caches()
    return [float(np.max(loads[threads]) / np.mean(loads[threads])) for threads in THREADS]


def _bytes(*trees: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(trees))


def _matmul(label: str, weights: Any, sizes: Any, dtype: str = "int8") -> Case:
    x = jnp.zeros((sum(sizes), weights.shape[1]), dtype)
    options = {"x_scale": jnp.ones(len(x))} if dtype == "int8" else {}
    run = functools.partial(jaxaclnn.grouped_matmul, x, weights, sizes, **options)
    used = _bytes(weights) * np.count_nonzero(sizes) // len(sizes)
    return Case(label, used + x.nbytes, functools.partial(run, implementation="cpu"))


def _attention(tokens: int, keys: int) -> Case:
    pages = -(-keys // PAGE_SIZE)
    query = jnp.zeros((tokens, HEADS, SIZE))
    pool = jnp.zeros((pages, PAGE_SIZE, KEY_HEADS, SIZE), jnp.bfloat16)
    arrays = query, pool, pool, np.arange(pages)[None], [0, tokens], [keys]
    run = functools.partial(jaxaclnn.paged_attention, *arrays, is_causal=True, implementation="cpu")
    return Case(f"attention, {keys:,} keys", _bytes(query, pool, pool), run)


def cases(tokens: int) -> Iterator[Case]:
    """The kernels of a step of Granite's, in W4A8. The head meets only the last token."""

    def int8(n: int) -> Any:
        return jaxaclnn.Int8Weights(jnp.zeros((1, HIDDEN, n), "int8"), jnp.ones((1, 1, n)))

    def int4(k: int, n: int) -> Any:
        packed = jnp.zeros((EXPERTS, k, n // 8), "int32")
        return jaxaclnn.Int4Weights(packed, jnp.ones((EXPERTS, k // 128, n)))

    yield _matmul("queries, keys and values", int8((HEADS + 2 * KEY_HEADS) * SIZE), [tokens])
    yield _attention(tokens, 530 if tokens == 1 else tokens)
    yield _attention(tokens, 8200)
    yield _matmul("attention's output", int8(HIDDEN), [tokens])
    yield _matmul("router", jnp.zeros((1, HIDDEN, EXPERTS), "bfloat16"), [tokens], "float32")
    chosen = np.arange(EXPERTS) % (EXPERTS // TOP) == 0
    sizes = chosen.astype(int) if tokens == 1 else group_sizes(TOP * tokens, "skewed", EXPERTS)
    yield _matmul("experts, up", int4(HIDDEN, 2 * INNER), sizes)
    yield _matmul("experts, down", int4(INNER, HIDDEN), sizes)
    if tokens == 1:
        yield _matmul("head", int8(VOCABULARY), [1])


def main(ask: Ask | None) -> None:
    for tokens in (1, 512):
        timing.heading(f"The critical path over an even share, for {tokens} of Granite's tokens")
        for label, bytes_read, run in cases(tokens):
            for threads, path in zip(THREADS, critical_paths(run), strict=True):
                most = MOST_PATH if bytes_read >= threads * LEAST_BYTES else None
                detail = f"{bytes_read / threads / 1024:.0f} KiB a thread"
                timing.line(f"{label}, {threads} threads", path, detail, most=most)
