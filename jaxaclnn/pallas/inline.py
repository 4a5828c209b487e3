"""The instructions behind `copies.py` and `mma.py`, in Mosaic's own terms.

The interpreter runs none of this. The tests run its PTX on numbers instead.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jaxaclnn.core import compat
from jaxaclnn.pallas import gpu

arith, llvm, nvvm, vector = map(compat.mlir_dialect, ("arith", "llvm", "nvvm", "vector"))

CHUNK_BYTES = 16  # that a thread copies at once
_NARROW_PITCH = 2**24  # below it, a thread's first entry is within 32 bits of a tile's
_SCALAR = plgpu.Layout.WG_SPLAT(())
INPUT = plgpu.RefType(write=False) if compat.DECLARES_INLINE_WRITES else plgpu.RefType()


class Window(NamedTuple):
    """The part of a matrix in global memory that a tile stands for.

    Columns count in the tile's type, and come in as many as a thread moves at once.
    """

    matrix: Any
    top: Any
    left: Any
    rows: Any  # how many are wanted; it may be negative, or more than the tile has
    columns: Any = None  # likewise, or None for all


def copy_chunks(
    source: Window, target: Any, swizzle: int, layout: Any, gathered: jax.Array | None
) -> None:
    """A `cp.async` of 16 bytes for each register of `layout`.

    `gathered` has each entry's row, counted from the window's top; a negative one is not wanted.
    """
    shape, itemsize, rows = target.shape, target.dtype.itemsize, [gathered] * (gathered is not None)
    source = _with_arrays(source)
    tiles = plgpu.RefType(gpu.swizzled(shape, target.dtype, widest=swizzle).transforms)
    types = _types_of(source, INPUT), tiles, [layout] * len(rows)

    @plgpu.inline_mgpu(arg_types=types)
    def copy(_: Any, source: Window, target: Any, rows: Sequence[Any]) -> None:
        tiled = layout.to_mgpu()
        first, offsets = first_entry(tiled), register_offsets(tiled, shape)
        chunks = mosaic.FragmentedArray.transfer_tiled(target, swizzle, tiled, shape, False)
        for own, _, _, to in chunks:
            row = vector.extract(own(rows[0].registers), [], [0]) if rows else None
            _copy_chunk(to, *_locate(source, itemsize, first, own(offsets), row))

    copy(source, target, rows)


def copy_unswizzled(source: Window, target: Any) -> None:
    """A `cp.async` for each 16 bytes of a matrix that is stored row after row."""
    (rows, columns), itemsize, source = target.shape, target.dtype.itemsize, _with_arrays(source)
    run = CHUNK_BYTES // itemsize

    @plgpu.inline_mgpu(arg_types=(_types_of(source, INPUT), plgpu.RefType()))
    def copy(_: Any, source: Window, target: Any) -> None:
        for chunk in _shares_of(rows * columns // run):
            entry = arith.muli(chunk, _number(run))
            first = [part(entry, _number(columns)) for part in (arith.divui, arith.remui)]
            to = utils.getelementptr(utils.memref_ptr(target), [entry], _integer(8 * itemsize))
            _copy_chunk(to, *_locate(source, itemsize, first, (0, 0)))

    copy(source, target)


def copy_words(source: Any, target: Any) -> None:
    """A `cp.async` for each word."""
    (count,) = target.shape

    @plgpu.inline_mgpu(arg_types=(INPUT, plgpu.RefType()))
    def copy(_: Any, source: Any, target: Any) -> None:
        pointers = utils.memref_ptr(target), _global(source)
        for own in _shares_of(count):
            words = (utils.getelementptr(pointer, [own], _integer(32)) for pointer in pointers)
            nvvm.cp_async_shared_global(*words, 4, nvvm.LoadCacheModifierKind.CA)

    copy(source, target)


def commit_copies() -> None:
    @plgpu.inline_mgpu()
    def commit(_: Any) -> None:
        nvvm.cp_async_commit_group()

    commit()


def wait_for_copies(pending: int) -> None:
    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        nvvm.cp_async_wait_group(pending)  # only this thread's
        utils.warpgroup_barrier()

    wait()


def mma(
    total: jax.Array, lhs: jax.Array, rhs: jax.Array, row_warps: int, lhs_layout: Any
) -> jax.Array:
    """Pallas' own places the warps itself, and takes no left operand in wgmma's layouts.

    Those hold the same registers in the same order.
    """
    kinds = plgpu.Layout.MMA_ACC, plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS
    sums, left, right = (kind(lhs.dtype, m_warps=row_warps) for kind in kinds)
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, sums)

    @plgpu.inline_mgpu(arg_types=(sums, lhs_layout or left, right), return_type=result)
    def multiply(_: Any, total: Any, lhs: Any, rhs: Any) -> Any:
        registers = lhs.registers.reshape(left.to_mgpu().registers_shape(lhs.shape))
        lhs = compat.array_in_registers(registers, left.to_mgpu(), is_signed=lhs.is_signed)
        return mosaic.mma(total, lhs, rhs)

    return multiply(total, lhs, rhs)


def store(target: Window, values: jax.Array, layout: Any) -> None:
    """A store under a predicate for each register."""
    itemsize, target = values.dtype.itemsize, _with_arrays(target)

    @plgpu.inline_mgpu(arg_types=(_types_of(target, plgpu.RefType()), layout))
    def write(_: Any, target: Window, values: Any) -> None:
        first, count = first_entry(values.layout), values.layout.vector_length * itemsize // 4
        operands = ", ".join(f"${1 + word}" for word in range(count))
        code = f"st.global{f'.v{count}' * (count > 1)}.b32 [$0], {{{operands}}};"
        offsets = register_offsets(values.layout, values.shape)
        for register, offset in zip(values.registers.flat, offsets.flat, strict=True):
            address, wanted = _locate(target, itemsize, first, offset)
            packed = utils.bitcast(register, ir.VectorType.get((count,), _integer(32)))
            words = (vector.extract(packed, [], [word]) for word in range(count))
            utils.inline_ptx(code, llvm.ptrtoint(_integer(64), address), *words, predicate=wanted)

    write(target, values)


def _copy_chunk(target: Any, source: Any, wanted: Any) -> None:
    size = arith.select(wanted, _number(CHUNK_BYTES), _number(0))  # the rest is filled with zeros
    kind = nvvm.LoadCacheModifierKind.CG
    nvvm.cp_async_shared_global(target, source, CHUNK_BYTES, kind, cp_size=size)


def _shares_of(count: int) -> Iterator[Any]:
    """A thread's share of so many copies, by their numbers. Spare threads repeat the others'."""
    # Read anew, or the compiler would keep the addresses in registers all through a loop.
    code = "mov.u32 $0, %tid.x;"
    thread = utils.inline_ptx(code, result_types=_integer(32), has_side_effects=True)
    for first in range(0, count, gpu.THREADS):
        yield arith.remui(arith.addi(thread, _number(first)), _number(count))


def _with_arrays(window: Window) -> Window:
    return Window(window.matrix, *jax.tree.map(jnp.int32, window[1:]))


def _types_of(window: Window, matrix: Any) -> Window:
    return Window(matrix, *jax.tree.map(lambda _: _SCALAR, window[1:]))


def first_entry(layout: Any) -> list[Any]:
    """The row and the column of a thread's first register."""
    origin = (0,) * (2 + layout.tiled_tiling_rank)
    units = [
        layout.tiling.untile_indices((*origin[:axis], 1, *origin[axis + 1 :]))
        for axis in range(len(origin))
    ]
    indices = list(map(arith.addi, layout.warp_indices(), layout.lane_indices()))
    return [
        utils.dyn_dot(indices, [_number(unit[axis]) for unit in units[-len(indices) :]])
        for axis in (0, 1)
    ]


def register_offsets(layout: Any, shape: tuple[int, ...]) -> np.ndarray:
    """For each register, how many rows and columns it is from the first."""
    offsets = np.empty(layout.registers_shape(shape), object)
    for index in np.ndindex(offsets.shape):
        offsets[index] = layout.tiling.untile_indices(index)
    return offsets


def _locate(
    window: Window, itemsize: int, first: Sequence[Any], offset: Sequence[int], row: Any = None
) -> tuple[Any, Any]:
    """The address of the register that is `offset` from the `first`, and whether it is wanted.

    The terms stay apart, so that offsets become part of the instruction and take no register.
    """
    kind = ir.MemRefType(window.matrix.type)
    pitch = kind.get_strides_and_offset()[0][0] * utils.bytewidth(kind.element_type)
    top, left, *counts = (None if x is None else x.registers.item() for x in window[1:])
    corner = _moved(_global(window.matrix), (top, pitch), (left, itemsize))
    # Or the compiler would keep a whole address in each thread for each matrix.
    corner = llvm.inline_asm(corner.type, [corner], "mov.b64 $0, $1;", "=l,l")
    own = arith.muli(first[1], _number(itemsize))
    rows = arith.addi(first[0], _number(offset[0])) if row is None else row
    if row is None and pitch < _NARROW_PITCH:
        own, rows = arith.addi(own, arith.muli(first[0], _number(pitch))), _number(offset[0])
    pointer = _moved(corner, (own, 1), (rows, pitch), (_number(offset[1]), itemsize))
    tests = [
        arith.cmpi(arith.CmpIPredicate.slt, own, arith.subi(count, _number(static)))
        for own, static, count in zip(first, offset, counts, strict=True)
        if count is not None
    ]
    if row is not None:
        tests.append(arith.cmpi(arith.CmpIPredicate.sge, row, _number(0)))
    return pointer, functools.reduce(arith.andi, tests)


def _moved(pointer: Any, *steps: tuple[Any, int]) -> Any:
    """By each count times its size in bytes, in 64 bits."""
    for count, size in steps:
        distance = arith.muli(arith.extsi(_integer(64), count), utils.c(size, _integer(64)))
        pointer = utils.getelementptr(pointer, [distance], _integer(8))
    return pointer


def _global(ref: Any) -> Any:
    return llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), utils.memref_ptr(ref))


def _integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def _number(value: int) -> Any:
    return utils.c(value, _integer(32))
