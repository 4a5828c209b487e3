"""What only the paged kernels have: their schedule and their limits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.paged import shapes
from jaxaclnn import AclnnError, GpuAttentionTiles, TpuAttentionTiles, explain, paged_attention
from jaxaclnn.attention.paged.kernels import schedule
from jaxaclnn.attention.problem import Band, Operands, Problem
from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips
from tests.attention.oracle import offsets

TOKENS, GROUP, TILE, KEYS, WORKERS, WINDOW = 30, 3, 8, 4, 5, 20
needs_kernels = pytest.mark.skipif(not compat.HAS_KERNELS, reason="needs a newer jax")


@jax.jit
def planned(cu_q, cu_kv):
    problem = Problem(cu_q, cu_kv, 1.0, Band(WINDOW, 0, bottom_right=True))
    operands = Operands(jnp.zeros((TOKENS, GROUP, 1)), *jnp.zeros((2, 1, 1, 1)))
    rows = schedule.describe_rows(problem, operands, TILE)
    return schedule.plan(rows, schedule.most_pieces(problem, operands, TILE), TILE, KEYS, WORKERS)


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 60)), min_size=4, max_size=4))
def test_the_workers_take_equal_shares_and_every_pair_once(lengths):
    cu_q, cu_kv = map(offsets, zip(*lengths, strict=True))
    plan, blocks, parts = jax.device_get(planned(cu_q, cu_kv)), [], []
    for worker in range(WORKERS):
        for number in range(plan.worker_visits[worker]):
            tile, first, end, piece, part = map(int, plan.visit(worker, number))
            parts.append(part)
            for step in range(first, end):
                blocks.append(
                    (tile, plan.pieces.sequence[piece], plan.first_key(piece, step, KEYS))
                )
                piece = int(plan.next_piece(piece, step))
    wanted = {
        ((GROUP * (cu_q[b] + i) + head) // TILE, b, j // KEYS * KEYS)
        for b, (rows, keys) in enumerate(lengths)
        for i, head, j in np.ndindex(rows, GROUP, keys)
        if 0 <= i + keys - rows - j <= WINDOW
    }
    assert len(set(blocks)) == len(blocks) and len(set(parts)) == len(parts)
    assert wanted <= set(blocks)
    assert all(key == 0 for _, _, key in set(blocks) - wanted)  # a piece that sees no key
    assert np.diff(plan.worker_step).max() <= max(-(-len(blocks) // WORKERS), 2)


def on(chip, monkeypatch):
    monkeypatch.setattr(chips, "traced_for", lambda *_: chip)


@needs_kernels
@pytest.mark.parametrize(
    ("chip", "call", "reason"),
    [
        (chips.H100, {"page_size": 12}, "page sizes that are multiples of 8, not 12"),
        (chips.H100, {"sizes": (128, 80)}, "multiples of 32, not 80"),
        (chips.H100, {"sizes": (576, 512)}, "up to 256, not 576"),
        (
            chips.H100,
            {"cache": jnp.float16},
            "pages of float16 and float16 with a query of bfloat16",
        ),
        (chips.H100, {"tokens": 0}, "empty"),
        (chips.H100, {"tokens": 2**22, "page_size": 2**12, "keys": 2**27}, "more steps"),
        (chips.V5E, {"sizes": (64, 64)}, "heads of 128, not 64"),
        (chips.V5E, {"heads": (6, 6)}, "2, 4, 8 or a multiple of 16 key heads, not 6"),
        (chips.V5E, {"heads": (128, 128)}, "MiB of VMEM"),
        (chips.V5E, {"sequences": 1024}, "page table and the schedule"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_refusal_gives_its_reason_and_leaves_the_call_to_xla(chip, call, reason, monkeypatch):
    on(chip, monkeypatch)
    (choice,) = explain(paged_attention, *shapes(**call))
    assert choice.backend == "xla" and reason in choice.reason


@needs_kernels
@pytest.mark.parametrize(
    ("chip", "tiles"),
    [
        (chips.H100, GpuAttentionTiles(32)),
        (chips.V5E, TpuAttentionTiles((2048, 2048))),
    ],
)
def test_tiles_that_do_not_fit(chip, tiles, monkeypatch):
    on(chip, monkeypatch)
    with pytest.raises(AclnnError, match=type(tiles).__name__):
        jax.eval_shape(functools.partial(paged_attention, implementation=tiles), *shapes())


@needs_kernels
@pytest.mark.parametrize("wide", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("narrow", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_fp8_code_is_widened_without_an_instruction_for_it(narrow, wide):
    from jaxaclnn.attention.paged.kernels.ampere import widened

    codes = np.arange(256).astype(np.int8)
    got = widened(jnp.asarray(codes), narrow, wide)  # jitted, XLA may skip float16's overflow
    np.testing.assert_array_equal(np.asarray(got, "f4"), codes.view(narrow).astype("f4"))
