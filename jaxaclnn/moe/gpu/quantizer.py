"""Kernels that quantize rows as `quantize_int8` does, into the layout that the product takes.

A block holds one row in registers, so it reads it once. Each thread loads the four elements that
are neighbours in register order, and stores them as one word. The padding is left unwritten: it
meets zero weights, or gives results that nobody stores.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.pallas import gpu

_RUN = 16  # the elements among which the register order moves one
_RUNS = 32  # that a warpgroup covers at once, with four threads to each
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((_RUNS, 4), (8, 4), (1,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)

Read = Callable[[int, int, int], jax.Array]  # one of each word's bytes, for some runs from a first


def spread(
    x: jax.Array, places: jax.Array, weights: jax.Array, shape: tuple[int, int], interpret: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Writes token t to each of the rows `places[t]`. Gives the rows, their scales and weights."""

    def kernel(x: Any, places: Any, weights: Any, out: Any, scales: Any, row_weights: Any) -> None:
        token = lax.axis_index("row")
        words, scale = _quantized(functools.partial(_read, x.at[token]), x.shape[1])

        @pl.loop(0, places.shape[1])
        def _(choice: jax.Array) -> None:
            row = places[token, choice]
            _write(words, out.at[row])
            scales[row], row_weights[row] = scale, weights[token, choice]

    return _launch(kernel, "quantize", [_in_runs(x), places, weights], len(x), shape, 2, interpret)


def gated(
    products: Sequence[jax.Array],
    inner: int,
    weights: jax.Array,
    offsets: jax.Array,
    shape: tuple[int, int],
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """`swiglu` of the routed rows of one or two `products`, and their scales times `weights`."""
    runs = inner // _RUN

    def kernel(products: Any, weights: Any, offsets: Any, out: Any, factors: Any) -> None:
        row = lax.axis_index("row")

        def read(first: int, count: int, byte: int) -> jax.Array:
            other = first + (runs if len(products) == 1 else 0)
            gate = _read(products[0].at[row], first, count, byte)
            return gate * lax.logistic(gate) * _read(products[-1].at[row], other, count, byte)

        @pl.when(row < offsets[offsets.shape[0] - 1])
        def _() -> None:
            words, scale = _quantized(read, runs)
            _write(words, out.at[row])
            factors[row] = scale * weights[row]

    operands = [list(map(_in_runs, products)), weights, offsets]
    return _launch(kernel, "swiglu_quantize", operands, len(products[0]), shape, 1, interpret)


def _launch(
    kernel: Any, name: str, operands: Any, rows: int, shape: Any, vectors: int, interpret: bool
) -> Any:
    words = jax.ShapeDtypeStruct((shape[0], shape[1] // _RUN, 4), jnp.int32)
    outputs = [words, *[jax.ShapeDtypeStruct(shape[:1], jnp.float32)] * vectors]
    words, *others = gpu.launch(
        kernel, operands, name=name, out_shape=outputs, grid={"row": rows}, interpret=interpret
    )
    return lax.bitcast_convert_type(words, jnp.int8).reshape(shape), *others


def _in_runs(x: jax.Array) -> jax.Array:
    """[rows, runs, a run's halves, its words, a word's two elements in each half]."""
    return x.reshape(len(x), -1, 2, 4, 2)


def _read(row: Any, first: int, count: int, byte: int) -> jax.Array:
    part = row.at[first : first + count, byte // 2, :, byte % 2]
    return plgpu.load(part, layout=_LAYOUT, optimized=False).astype(jnp.float32)


def _quantized(read: Read, runs: int) -> tuple[dict[int, jax.Array], jax.Array]:
    """The row's words in windows, by their first run, and its scale. Two windows may overlap."""
    windows = {0: runs // _RUNS * _RUNS} | ({runs - _RUNS: _RUNS} if runs % _RUNS else {})
    values = {first: [read(first, n, byte) for byte in range(4)] for first, n in windows.items()}

    def size(x: jax.Array) -> jax.Array:
        return jnp.where(_is_finite(x), jnp.abs(x), jnp.inf)

    sizes = (functools.reduce(jnp.maximum, map(size, four)) for four in values.values())
    largest = functools.reduce(jnp.maximum, (x.max(0).max() for x in sizes))
    scale = jnp.where(_is_finite(largest), largest, jnp.nan) / 127

    def shifted(byte: int, x: jax.Array) -> jax.Array:
        steps = x / scale
        level = jnp.clip(jnp.round(jnp.where(_is_finite(steps), steps, 0)), -127, 127)
        return (level.astype(jnp.int32) & 0xFF) << 8 * byte

    return {
        first: functools.reduce(jnp.bitwise_or, map(shifted, range(4), four))
        for first, four in values.items()
    }, scale


def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.abs(x) < jnp.inf


def _write(words: dict[int, jax.Array], row: Any) -> None:
    for first, window in words.items():
        row[first : first + len(window)] = window
