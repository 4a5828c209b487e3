"""The one step from stored weights to a product's left operand, for every format and direction.

Halfwords in the layout of that operand are decoded where they are, a plane at a time.
A thread fetches the scales of its own columns from shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jaxaclnn.core import compat
from jaxaclnn.moe import packed
from jaxaclnn.moe.gpu import pairs
from jaxaclnn.moe.gpu.geometry import DecodedGeometry
from jaxaclnn.moe.gpu.pairs import Scale, Word
from jaxaclnn.moe.gpu.registers import array_of, constant
from jaxaclnn.pallas import inline

arith, llvm, vector = map(compat.mlir_dialect, ("arith", "llvm", "vector"))

_STORED = {"int4": jnp.int32, "e2m1": jnp.int32, "int8": jnp.int8, "e4m3": jnp.uint8}
_SECOND_ROW = 8  # how far a thread's two rows of an operand are apart


def decode(
    geometry: DecodedGeometry, halfwords: Any, scales: Sequence[Any], k: slice
) -> list[jax.Array]:
    """A block's rows `k` in bfloat16, as [halfwords, k] for each plane.

    Transposed, there is one operand, which has the planes side by side: [k, columns].
    `scales` are the block's, and then any offsets, as integers of their size.
    """
    if geometry.tiles.interpret:
        return _meaning(geometry, halfwords, scales, k)
    layout = plgpu.Layout.WGMMA
    codes = plgpu.load(halfwords.at[k] if geometry.transposed else halfwords.at[k].T, layout=layout)
    count = 1 if geometry.transposed else geometry.planes
    shape = codes.shape[0], codes.shape[1] * geometry.planes // count
    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), layout)
    types = layout, *[inline.INPUT] * len(scales)

    @plgpu.inline_mgpu(arg_types=types, return_type=[result] * count)
    def in_registers(_: Any, codes: Any, *scales: Any) -> list[Any]:
        finders = [_scale_finder(geometry, ref, codes.layout, k.start) for ref in scales]
        offsets = inline.register_offsets(codes.layout, codes.shape)
        planes = np.empty((geometry.planes, offsets.size), object)
        for number, offset in enumerate(offsets.flat):
            word = utils.bitcast(codes.registers.flat[number], ir.IntegerType.get_signless(32))
            for plane, own in enumerate(zip(*(find(*offset) for find in finders), strict=True)):
                pair = pairs.scaled(pairs.elements(geometry.element, word, plane), *own)
                planes[plane, number] = utils.bitcast(pair, ir.Type.parse("vector<2xbf16>"))
        return [array_of(operand, result) for operand in np.split(planes, count)]

    return in_registers(codes, *scales)


def _meaning(
    geometry: DecodedGeometry, halfwords: Any, scales: Sequence[Any], k: slice
) -> list[jax.Array]:
    size = geometry.rows_to_a_scale
    scale, *offset = (ref[k.start // size :].view(geometry.scale_type) for ref in scales)
    # XLA's CPU compiler fails when it merges this view with the next.
    elements = lax.optimization_barrier(halfwords[k].view(_STORED[geometry.element]))
    real = packed.decode(geometry.element, elements, scale, next(iter(offset), None), size)
    planes = [real[:, i :: geometry.planes].astype(jnp.bfloat16) for i in range(geometry.planes)]
    return [jnp.hstack(planes)] if geometry.transposed else [plane.T for plane in planes]


def _scale_finder(
    geometry: DecodedGeometry, scales: Any, layout: Any, top: int
) -> Callable[[int, int], list[Scale]]:
    """Gives each plane's scale for the register that is so far from a thread's first."""
    dtype, size, across = geometry.scale_type, geometry.rows_to_a_scale, geometry.halfwords_shape[1]
    run = geometry.planes * dtype.itemsize  # the bytes of a halfword's scales
    row, column = inline.first_entry(layout)
    if geometry.transposed:  # a warp's 16 rows lie in one group
        group = arith.divui(arith.addi(row, constant(top)), constant(size))
        first = arith.addi(arith.muli(group, constant(across)), column)
    else:
        first = row

    @functools.cache
    def of_halfwords(*distances: int) -> list[Scale]:
        places = (arith.addi(first, constant(distance)) for distance in distances)
        low, high = (_load_run(scales, place, run) for place in places)
        return [pairs.scale_at(dtype, low, high, plane) for plane in range(geometry.planes)]

    def find(down: int, right: int) -> list[Scale]:
        if geometry.transposed:
            return of_halfwords(right, right + 1)
        start = (top + right) // size * across
        both_rows = of_halfwords(start, start + _SECOND_ROW)
        return [pairs.for_both(scale, down // _SECOND_ROW) for scale in both_rows]

    return find


def _load_run(ref: Any, place: Word, size: int) -> list[Word]:
    """The words of one run of `size` bytes, or a word that starts with it."""
    word = ir.IntegerType.get_signless(32)
    kind = ir.VectorType.get((size // 4,), word) if size > 2 else ir.IntegerType.get_signless(16)
    run = llvm.load(kind, utils.getelementptr(utils.memref_ptr(ref), [place], kind), alignment=size)
    return [vector.extract(run, [], [i]) for i in range(size // 4)] or [arith.extui(word, run)]
