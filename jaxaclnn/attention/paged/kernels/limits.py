"""Which paged calls the kernels take, and their tiles."""

import math
from typing import Any

import jax.numpy as jnp

from jaxaclnn.attention.ampere.tiles import AmpereAttentionTiles
from jaxaclnn.attention.hopper.tiles import GpuAttentionTiles
from jaxaclnn.attention.kernels import vectors
from jaxaclnn.attention.paged.kernels import schedule
from jaxaclnn.attention.paged.problem import Paging
from jaxaclnn.attention.problem import Operands, Problem
from jaxaclnn.attention.tpu.tiles import VMEM_LIMIT, TpuAttentionTiles
from jaxaclnn.core.arguments import INT32_MAX
from jaxaclnn.core.numerics import round_up
from jaxaclnn.dispatch.chips import LANES, SHARED_BYTES, SUBLANES, Chip
from jaxaclnn.errors import unfit_tiles
from jaxaclnn.pallas.hardware import HOPPER_BUFFER_BYTES

GPU_ROWS = 64  # of a tile
_FP8 = jnp.float8_e4m3fn, jnp.float8_e5m2
_KIB = 1024
# The chip keeps 1 KiB for each block, and the barriers need a little.
_HALF_OF_SHARED = (SHARED_BYTES + _KIB) // 2 - 2 * _KIB
_TOO_WIDE = "at these head sizes two steps do not fit in shared memory"
_MOST_SCALARS = 200_000  # in a TPU's 1 MiB of scalar memory


def hopper_refusal(chip: Chip, problem: Problem, operands: Operands, paging: Paging) -> str | None:
    if reason := vectors.refusal(operands, (jnp.bfloat16, jnp.float16)):
        return reason
    if paging.page_size % 8:
        return f"the kernel takes page sizes that are multiples of 8, not {paging.page_size}"
    for pool in operands[1:3]:
        if pool.shape[2] % 32:
            return f"the kernel takes head sizes that are multiples of 32, not {pool.shape[2]}"
    return _shared_refusal(problem, operands, paging, (operands.query.dtype, *_FP8))


def hopper_tiles(
    chip: Chip, problem: Problem, operands: Operands, paging: Paging
) -> GpuAttentionTiles:
    """Two blocks for each multiprocessor, if both find room for two stages."""
    plain = operands.slopes is None and problem.softcap is None
    keys = 128 if plain and operands.key.shape[2] + operands.value.shape[2] <= 128 else 64
    resident = 2 if _stages_within(_HALF_OF_SHARED, keys, operands) >= 2 else 1
    stages = _stages_within(_HALF_OF_SHARED if resident == 2 else SHARED_BYTES, keys, operands)
    blocks = resident * chip.gpu.multiprocessors
    return GpuAttentionTiles(forward_keys=keys, stages=min(stages, 4), blocks=blocks)


def hopper_stages(tiles: GpuAttentionTiles, operands: Operands) -> int:
    if tiles.forward_keys < GPU_ROWS:
        raise unfit_tiles(tiles, "paged attention takes steps of 64 or 128 keys")
    if (stages := _stages_within(HOPPER_BUFFER_BYTES, tiles.forward_keys, operands)) < 2:
        raise unfit_tiles(tiles, _TOO_WIDE)
    return min(stages, tiles.stages)


def ampere_refusal(chip: Chip, problem: Problem, operands: Operands, paging: Paging) -> str | None:
    if reason := hopper_refusal(chip, problem, operands, paging):
        return reason
    if _stages_within(chip.gpu.shared_bytes, _fewest_keys(operands), operands) < 2:
        return _TOO_WIDE
    return None


def ampere_tiles(
    chip: Chip, problem: Problem, operands: Operands, paging: Paging
) -> AmpereAttentionTiles:
    """Two blocks for each multiprocessor if they find room, and then the longer step."""
    options = (
        (resident, keys, _stages_within(chip.gpu.shared_bytes_of_each(resident), keys, operands))
        for resident in (2, 1)
        for keys in (64, _fewest_keys(operands))
    )
    resident, keys, stages = next(option for option in options if option[2] >= 2)
    blocks = resident * chip.gpu.multiprocessors
    return AmpereAttentionTiles((GPU_ROWS, keys), stages=min(stages, 4), blocks=blocks)


def ampere_tile_refusal(
    tiles: AmpereAttentionTiles, chip: Chip, problem: Problem, operands: Operands, paging: Paging
) -> str | None:
    if tiles.forward[1] < _fewest_keys(operands):
        return "FP8 pages of these head sizes need steps of 64 or 128 keys"
    if _stages_within(chip.gpu.shared_bytes, tiles.forward[1], operands) < tiles.stages:
        return f"at these head sizes {tiles.stages} steps do not fit in shared memory"
    return None


def strip_width(keys: Any, values: Any) -> int:
    """The columns of one swizzle, which is the least that can be sliced from shared memory."""
    return math.gcd(keys.shape[-1], values.shape[-1], 64)


def _fewest_keys(operands: Operands) -> int:
    """That `cp.async` copies at once: 2 KiB of a strip."""
    return max(2 * _KIB // (strip_width(*operands[1:3]) * operands.key.itemsize), 32)


def _stages_within(room: int, keys: int, operands: Operands) -> int:
    depth, width, itemsize = operands.key.shape[2], operands.value.shape[2], operands.key.itemsize
    widened = 2 * keys * (depth + width) if itemsize == 1 else 0
    return (room - 2 * GPU_ROWS * depth - widened) // (keys * (depth + width) * itemsize)


def tpu_refusal(chip: Chip, problem: Problem, operands: Operands, paging: Paging) -> str | None:
    if reason := vectors.refusal(operands, (jnp.bfloat16, jnp.float32)):
        return reason
    types = operands.query.dtype, jnp.bfloat16, *_FP8
    if reason := _shared_refusal(problem, operands, paging, types):
        return reason
    for pool in operands[1:3]:
        if pool.shape[2] != LANES:
            return f"the kernel takes heads of {LANES}, not {pool.shape[2]}"
    # With any other number the chip pads each token's heads, and a stride would miss them.
    key_heads, in_a_word = operands.key.shape[1], 4 // operands.key.itemsize
    words, rest = divmod(key_heads, in_a_word)
    if rest or (SUBLANES % words and words % SUBLANES):
        counts = ", ".join(str(n * in_a_word) for n in (1, 2, 4))
        wanted = f"{counts} or a multiple of {SUBLANES * in_a_word} key heads"
        return f"in {operands.key.dtype} the kernel takes {wanted}, not {key_heads}"
    pieces = schedule.most_pieces(problem, operands, LANES)
    if (scalars := paging.table.size + (len(schedule.Pieces._fields) + 2) * pieces) > _MOST_SCALARS:
        return f"the page table and the schedule have {scalars} entries, and {_MOST_SCALARS} fit"
    return tpu_tile_refusal(TpuAttentionTiles((LANES, LANES)), chip, problem, operands, paging)


def tpu_tiles(
    chip: Chip, problem: Problem, operands: Operands, paging: Paging
) -> TpuAttentionTiles:
    rows = round_up(schedule.row_count(operands), LANES)
    sizes = (TpuAttentionTiles((min(rows, n), n), cores=chip.tpu.cores) for n in (512, 256, LANES))
    return next(x for x in sizes if not tpu_tile_refusal(x, chip, problem, operands, paging))


def tpu_tile_refusal(
    tiles: TpuAttentionTiles, chip: Chip, problem: Problem, operands: Operands, paging: Paging
) -> str | None:
    """A quarter of the memory is left for the compiler's own values."""
    (rows, keys), narrow, wide = tiles.forward, operands.key.itemsize, operands.query.itemsize
    of_row = 2 * wide + 4 * 6  # the query twice; the result twice, its three sums, and a slope
    needs = operands.key.shape[1] * LANES * (rows * of_row + keys * 2 * (2 * narrow + wide))
    if needs > (room := VMEM_LIMIT * 3 // 4):
        return f"with these key heads it needs {needs >> 20} MiB of VMEM, and has {room >> 20}"
    return None


def _shared_refusal(
    problem: Problem, operands: Operands, paging: Paging, types: tuple[object, ...]
) -> str | None:
    query, key, value = operands[:3]
    if key.dtype != value.dtype or key.dtype not in types:
        pages = f"pages of {key.dtype} and {value.dtype}"
        return f"the kernel does not take {pages} with a query of {query.dtype}"
    if not len(query):
        return "the query is empty"
    most_steps = paging.table.shape[1] * paging.page_size // GPU_ROWS + 2
    if schedule.most_pieces(problem, operands, GPU_ROWS) * most_steps > INT32_MAX // 2:
        return "the call could have more steps than the kernel can count"
    return None
