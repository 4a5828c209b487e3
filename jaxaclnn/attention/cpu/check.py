"""Calls on which a new build must agree with the XLA path before it is trusted."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn.attention.cpu import passes
from jaxaclnn.attention.paged import cpu as paged_cpu
from jaxaclnn.attention.paged import xla as paged_xla
from jaxaclnn.attention.paged.problem import Paging
from jaxaclnn.attention.problem import Band, Operands, Problem
from jaxaclnn.attention.xla import passes as xla_passes
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.ffi.cpu.kernels import Call, Comparison

_TOLERANCES = {jnp.float32: 1e-4, jnp.float16: 5e-3, jnp.bfloat16: 4e-2}
# The first sequence takes several jobs and blocks, and the last row is padding.
_OFFSETS, _TOKENS = np.array([0, 141, 141, 150], np.int32), 151


def comparisons(call: Call) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> Any:  # numbers that every type holds exactly
        return np.float32(rng.integers(-64, 65, shape) / 64)

    shapes = (4, 37), (2, 37), (2, 70), (4, 70)
    *factors, d_out = (draw(_TOKENS, *shape) for shape in shapes)
    d_lse = draw(_TOKENS, 4)
    own = functools.partial(passes.forward, call), functools.partial(passes.backward, call), None
    portable = xla_passes.forward, xla_passes.backward, AttentionTiles(((64, 64),))
    offsets: Any = _OFFSETS
    plain = Problem(offsets, offsets, 0.4, Band(after=0))
    mask: Any = rng.random((1, 1, 141, 141)) < 0.8
    seed: Any = np.array([1, 2], np.uint32)
    scored = Problem(
        *(offsets, offsets, 0.4, Band(130, 9)),
        mask=mask,
        softcap=2.0,
        keep_probability=0.8,
        dropout_seed=seed,
        head_offset=offsets[0],
    )
    learned = {"bias": draw(1, 4, 141, 141), "slopes": draw(1, 4) / 16, "sinks": draw(4)}

    for problem, terms, types in ((plain, {}, _TOLERANCES), (scored, learned, [jnp.float32])):
        wanted = _both_passes(portable, problem, Operands(*factors, **terms), d_out, d_lse)
        for dtype in types:
            operands = Operands(*(x.astype(dtype) for x in factors), **terms)
            got = _both_passes(own, problem, operands, d_out.astype(dtype), d_lse)
            what = f"attention in {np.dtype(dtype)}" + " with every option" * bool(terms)
            yield Comparison(what, got, wanted, _TOLERANCES[dtype])
    yield _paged(call, *factors)


def _paged(call: Call, query: Any, key: Any, value: Any) -> Comparison:
    """Two single tokens and a chunk of a prompt, on shared pages of FP8 and of bfloat16."""
    table: Any = np.arange(3 * 60, dtype=np.int32).reshape(3, 60) * 7 % 30
    counts: Any = np.array([300, 70, 9], np.int32)
    offsets: Any = np.array([0, 1, 21, 22], np.int32), np.cumsum([0, *counts], dtype=np.int32)
    problem = Problem(offsets[0], offsets[1], 0.4, Band(after=0, bottom_right=True))
    pools = key[:150].astype(jnp.float8_e4m3fn), value[:150].astype(jnp.bfloat16)
    arrays = problem, Operands(query[:23], *pools), Paging(table, counts, 5)
    got = jax.jit(functools.partial(paged_cpu.forward, call, tiles=None))(*arrays)
    wanted = jax.jit(functools.partial(paged_xla.forward, tiles=AttentionTiles(((32, 64),))))
    return Comparison("paged attention", got, wanted(*arrays), _TOLERANCES[jnp.float32])


def _both_passes(backend: tuple[Any, Any, Any], *arrays: Any) -> Any:
    forward, backward, tiles = backend

    @jax.jit
    def run(problem: Problem, operands: Operands, d_out: Any, d_lse: Any) -> Any:
        result = forward(problem, operands, tiles)
        wanted = () if operands.bias is None else ("bias", "slopes")
        return result, backward(problem, operands, result, d_out, d_lse, wanted, tiles)

    return run(*arrays)
