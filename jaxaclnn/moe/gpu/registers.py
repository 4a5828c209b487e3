"""The two steps that regroup a thread's registers, which Pallas cannot express.

An integer product wants k as the minor axis, and CANN packs along n. Loaded as transposed
halfwords, the weights reach the right threads; what is left happens inside each thread. Its
row is then a halfword, and each of the 2 or 4 columns in it belongs to a plane with its own sums.

The interpreter cannot run inline Mosaic code, so it gets each step's meaning on whole arrays. The
tests run the register forms on numbers, through Mosaic's own layouts, against those meanings.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jaxaclnn.core import compat
from jaxaclnn.moe.gpu.geometry import HALFWORDS, STRIP

arith, vector = map(compat.mlir_dialect, ("arith", "vector"))

_SLOT = 16  # the k that four neighbouring threads hold in one int8 register each


class Instructions(NamedTuple):
    """What the register forms are written in."""

    select_bytes: Callable[[Any, Any, int], Any]  # PTX's prmt
    shift_left: Callable[[Any, int], Any]
    mask: Callable[[Any, int], Any]
    element: Callable[[Any, int], Any]
    join: Callable[[Sequence[Any]], Any]


def in_register_order(x: jax.Array, pair: int = 2) -> jax.Array:
    """Reorders the last axis as `unpack` leaves k: a thread's two pairs of each 16 are adjacent.

    A `pair` takes so many of its entries.
    """
    return x.reshape(*x.shape[:-1], -1, 2, 4, pair).swapaxes(-3, -2).reshape(x.shape)


def strip_layout(planes: int) -> Any:
    """The layout of a strip of results in which each thread keeps the sums that it has."""
    tiles = (STRIP, planes * HALFWORDS), (STRIP, planes * 16), (2, planes * 8), (planes,)
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), (-6,), (-2, -5), -1)


def unpack(halfwords: jax.Array, planes: int, kept: range, interpret: bool) -> list[jax.Array]:
    """int16 [64, k] as an int8 [64, k] for each plane, zero outside `kept`, in register order.

    Int4 comes out 16 times too large, which takes no extension of the sign.
    """
    if interpret:
        bits, k = 16 // planes, jnp.arange(halfwords.shape[1], dtype=jnp.int32)[None]
        wide = jnp.where((k >= kept.start) & (k < kept.stop), in_register_order(halfwords), 0)
        tops = (wide << (16 - bits * (plane + 1)) >> (16 - bits) for plane in range(planes))
        return [(top << (8 - bits)).astype(jnp.int8) for top in tops]

    layout = plgpu.Layout.WGMMA_8BIT
    result = plgpu.ShapeDtypeStruct(halfwords.shape, np.dtype("int8"), layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=[result] * planes)
    def regroup(_: Any, source: Any) -> list[Any]:
        words = _each(lambda pair: utils.bitcast(pair, _integer(32)), source.registers)
        four_bytes = ir.VectorType.get((4,), _integer(8))
        return [
            array_of(_each(lambda word: utils.bitcast(word, four_bytes), plane), result)
            for plane in unpack_registers(words, planes, kept, _MOSAIC)
        ]

    return regroup(halfwords)


def unpack_registers(words: np.ndarray, planes: int, kept: range, do: Instructions) -> list[Any]:
    """One thread's part of `unpack`. A word holds two halfwords, neighbours along k."""
    pairs = words.reshape(-1, 2, 2)  # 16 of k, its two halves, the thread's two rows
    result = np.empty((planes, len(pairs), 2), object)
    for slot, row in np.ndindex(len(pairs), 2):
        bits = (0xF0F0F0F0 if planes == 4 else 0xFFFFFFFF) if slot * _SLOT in kept else 0
        first, second = pairs[slot, :, row]
        parts = [do.select_bytes(first, second, picks) for picks in (0x6420, 0x7531)]
        if planes == 4:
            parts = [part for four in parts for part in (do.shift_left(four, 4), four)]
        for plane, part in enumerate(parts):
            result[plane, slot, row] = do.mask(part, bits)
    return list(result)


def interleave(sums: Sequence[jax.Array], planes: int, interpret: bool) -> list[jax.Array]:
    """Each plane's [64, rows] as strips of [8, columns], with the columns in order.

    Further sets of so many `planes` go side by side.
    """
    strips, sets = sums[0].shape[1] // STRIP, range(0, len(sums), planes)
    if interpret:
        each = [jnp.stack([plane.T for plane in sums[i : i + planes]], -1) for i in sets]
        return list(jnp.stack(each, 1).reshape(strips, STRIP, -1))

    shape = STRIP, len(sums) * HALFWORDS
    result = plgpu.ShapeDtypeStruct(shape, sums[0].dtype, strip_layout(planes))

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,) * len(sums), return_type=[result] * strips)
    def regroup(_: Any, *sources: Any) -> list[Any]:
        registers = [source.registers for source in sources]
        each = [interleave_registers(registers[i : i + planes], _MOSAIC) for i in sets]
        return [array_of(strip, result) for strip in np.stack(each, 1)]

    return regroup(*sums)


def interleave_registers(sums: Sequence[np.ndarray], do: Instructions) -> list[Any]:
    """One thread's part of `interleave`. A source register holds sums for two rows of x."""
    pairs = [plane.reshape(-1, 2) for plane in sums]  # the strip, the thread's two halfwords
    result = np.empty((len(pairs[0]), 2, 2), object)
    for strip, halfword, row in np.ndindex(result.shape):
        columns = [do.element(plane[strip, halfword], row) for plane in pairs]
        result[strip, halfword, row] = do.join(columns)
    return list(result)


def _integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def constant(value: int) -> Any:
    return utils.c(int(np.uint32(value).view(np.int32)), _integer(32))


def _each(function: Callable[[Any], Any], registers: np.ndarray) -> np.ndarray:
    return np.frompyfunc(function, 1, 1)(registers)


def array_of(registers: np.ndarray, kind: Any) -> Any:
    layout = kind.layout.to_mgpu()
    shaped = registers.reshape(layout.registers_shape(kind.shape))
    is_signed = True if jnp.issubdtype(kind.dtype, jnp.integer) else None
    return compat.array_in_registers(shaped, layout, is_signed=is_signed)


_MOSAIC = Instructions(
    select_bytes=lambda low, high, picks: utils.prmt(low, high, constant(picks)),
    shift_left=lambda word, bits: arith.shli(word, constant(bits)),
    mask=lambda word, bits: arith.andi(word, constant(bits)),
    element=lambda pair, place: vector.extract(pair, [], [place]),
    join=lambda parts: vector.from_elements(ir.VectorType.get((len(parts),), parts[0].type), parts),
)
