"""The paged TPU kernel beside JAX's `ragged_paged_attention`, in steps of 512 keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

import jaxaclnn
from benchmarks import timing
from benchmarks.paged import shapes
from benchmarks.static import schedule

KEYS, PAGE_SIZE, KEY_HEADS, GROUP = 512, 64, 8, 4
FEW_ROWS, ALL_ROWS = 32, 128


def peer(rows: int, query: Any, pool: Any, table: Any, offsets: Any, lengths: Any) -> Any:
    sizes = {"num_kv_pages_per_block": KEYS // PAGE_SIZE, "num_queries_per_block": rows // GROUP}
    count = jnp.full(1, len(lengths), jnp.int32)
    return ragged_paged_attention(query, pool, lengths, table, offsets, count, **sizes)


def bundles_at(depth: int, blocks: list[schedule.Block]) -> int:
    return sum(block.bundles for block in blocks if block.depth == depth)


def compare(chip: str) -> None:
    timing.heading(f"Paged bfloat16 attention on {chip}: a step's bundles over JAX's (static)")
    query, pool, _, *places = arrays = shapes(tokens=256, page_size=PAGE_SIZE)
    tiles = jaxaclnn.TpuAttentionTiles((ALL_ROWS, KEYS))
    attend = functools.partial(jaxaclnn.paged_attention, implementation=tiles)
    (own,) = schedule.kernels(chip, attend, *arrays).values()
    depth = min(block.depth for block in schedule.with_matmuls(own))
    few = sum(block.bundles for block in schedule.with_matmuls(own) if block.depth == depth)
    one_head = bundles_at(depth + 1, schedule.with_matmuls(own))
    one_page = bundles_at(depth + 1, own) - one_head
    decode = bundles_at(depth, own) + one_page * KEYS // PAGE_SIZE
    # It keeps keys and values in one pool.
    joint = jax.ShapeDtypeStruct((*pool.shape[:2], 2 * KEY_HEADS, pool.shape[3]), pool.dtype)
    for label, rows, bundles in (
        ("decoding", FEW_ROWS, decode),
        ("a prompt", ALL_ROWS, decode - few + KEY_HEADS * one_head),
    ):
        call = functools.partial(peer, rows)
        (blocks,) = schedule.kernels(chip, call, query, joint, *places).values()
        theirs = bundles_at(schedule.with_matmuls(blocks)[0].depth, blocks)
        timing.line(f"{label}, {rows} rows", bundles / theirs, f"{bundles}, peer {theirs}", most=1)


def main() -> None:
    for chip in ("v5e", "v6e"):
        compare(chip)
