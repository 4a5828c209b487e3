"""Compile times in a world of 768 simulated ranks, which needs a process of its own."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P

import jaxaclnn
from benchmarks import timing
from benchmarks.exchange import SLOTS, WIDTH, ours
from jaxaclnn import aclnn

WORLD, MOST_SECONDS = 768, 10
ATTENTION, TOKENS, TOP = WORLD // 2, 128, 8


def with_vendor_arguments(x: Any, ids: Any, count: Any) -> jax.Array:
    """Without the number of attention ranks, so that every rank may send to every other."""
    shapes = {"token_info_table_shape": (1, TOKENS, TOP)}
    shapes |= {"token_data_shape": (1, TOKENS, TOP, WIDTH)}
    window = aclnn.ffn_to_attention(x, *ids, count, group="ranks", world_size=WORLD, **shapes)
    return window.token_data


def layer(*arrays: Any) -> jax.Array:
    options = {"num_experts": WORLD - ATTENTION, "num_attention_ranks": ATTENTION}
    return jaxaclnn.disaggregated_expert_layer(*arrays, axis_name="ranks", **options)


def on_each_rank(dtype: Any, rows: int, *rest: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((WORLD * rows, *rest), dtype, sharding=P("ranks"))


def report(label: str, function: Callable[..., Any], *shapes: Any, target: bool = True) -> None:
    sharded = jax.shard_map(function, in_specs=P("ranks"), out_specs=P("ranks"))
    start = time.process_time()
    seconds = timing.compiler(sharded, *shapes)()
    detail = f"{time.process_time() - start:.1f} CPU s"
    outcome = "met" if seconds < MOST_SECONDS else "MISSED"
    verdict = f"target < {MOST_SECONDS} s: {outcome}" if target else ""
    print(f"  {label:<58}{seconds:6.1f} s  {detail:<28}{verdict}".rstrip(), flush=True)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", WORLD)
    jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("ranks",), (jax.sharding.AxisType.Explicit,)))
    timing.heading(f"Tracing and compiling for {ATTENTION} + {WORLD - ATTENTION} simulated ranks")
    x, ids = on_each_rank(jnp.bfloat16, 4 * SLOTS, WIDTH), on_each_rank("i4", 4 * SLOTS)
    report("ffn_to_attention", ours, x, ids, ids)
    report("aclnn.ffn_to_attention", with_vendor_arguments, x, [ids] * 4, on_each_rank("i4", 1))
    tokens = on_each_rank(jnp.bfloat16, TOKENS, WIDTH)
    choices = (on_each_rank(dtype, TOKENS, TOP) for dtype in ("i4", "f4"))
    experts = (on_each_rank(jnp.bfloat16, 1, rows, WIDTH) for rows in (WIDTH, WIDTH // 2))
    report("disaggregated_expert_layer", layer, tokens, *choices, *experts, target=False)


if __name__ == "__main__":
    main()
