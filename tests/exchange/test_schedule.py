"""The rounds by themselves, in worlds too large to run, and the manual's table of their cost."""

import itertools
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P

from benchmarks.exchange import traffic
from jaxaclnn import ffn_to_attention
from jaxaclnn.exchange.schedule import Schedule, default_capacity
from tests.support import on_ranks


def split(attention, ffn, hops=None, capacity=1):
    return Schedule("ranks", range(attention), range(attention, attention + ffn), capacity, hops)


def deliveries(schedule, world):
    """(sender, bucket, rank) for each bucket that is on a receiver after the last round."""
    buckets = math.prod(schedule.grid)
    held = np.arange(1, world * buckets + 1).reshape(world, *schedule.grid)
    for hop in schedule.path:
        before, held = held, np.zeros_like(held)
        for i, shift in enumerate(hop.shifts):
            pairs = (
                [(rank, rank) for rank in range(world)] if hop.stays(shift) else hop.pairs(shift)
            )
            sources, destinations = map(list, zip(*pairs, strict=True))
            assert len(set(sources)) == len(set(destinations)) == len(pairs)
            held.swapaxes(1, hop.axis + 1)[destinations, i] = before.take(i, hop.axis + 1)[sources]
    return {
        (*divmod(int(label) - 1, buckets), rank)
        for rank in schedule.receivers
        for label in held[rank][held[rank] > 0]
    }


def assert_delivers(outward, world):
    for schedule in (outward, outward.reversed()):
        places = itertools.product(enumerate(schedule.senders), enumerate(schedule.receivers))
        wanted = {(sender, (r - s) % schedule.ring, rank) for (s, sender), (r, rank) in places}
        addressed = {found[:2] for found in wanted}
        assert {found for found in deliveries(schedule, world) if found[:2] in addressed} == wanted


@pytest.mark.parametrize("hops", [1, 2])
def test_every_bucket_reaches_its_receiver_in_any_split(hops):
    for world in range(1, 14):
        assert_delivers(Schedule("ranks", range(world), range(world), 1, hops), world)
        for attention in range(1, world):
            assert_delivers(split(attention, world - attention, hops), world)
            assert_delivers(Schedule("ranks", range(attention), range(world), 1, hops), world)


@pytest.mark.parametrize(("attention", "ffn"), [(128, 128), (761, 7), (40, 728)])
def test_large_worlds(attention, ffn):
    assert_delivers(split(attention, ffn), attention + ffn)


def send(x, **options):
    ids = x[:, 0].astype("i4")
    return ffn_to_attention(x, ids, ids, axis_name="ranks", window_shape=8, **options).data


@pytest.mark.parametrize(
    ("world", "hops", "rounds"), [(128, None, 64), (130, None, 16), (130, 1, 65), (768, None, 39)]
)
def test_large_worlds_take_two_hops_unasked(world, hops, rounds):
    def one_rank(x):
        return send(x, num_attention_ranks=world // 2, hops=hops)

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((world,), ("ranks",))):
        whole = jax.shard_map(one_rank, in_specs=P(), out_specs=P("ranks"))
        program = jax.make_jaxpr(whole)(np.zeros((8, 4), "f2"))
    assert str(program).count("ppermute[") == 2 * rounds  # the addresses, and then the rows


def rows_sent(schedule):
    """By all ranks in one pass."""
    buckets = math.prod(schedule.grid)
    return schedule.capacity * sum(
        len(hop.pairs(shift)) * buckets // len(hop.shifts)
        for hop in schedule.path
        for shift in hop.shifts
        if not hop.stays(shift)
    )


@pytest.mark.parametrize("hops", [1, 2])
def test_the_compiled_program_sends_what_the_schedule_says(hops):
    run = on_ranks(lambda x: send(x, num_attention_ranks=3, capacity=5, hops=hops), 8)
    sent, shapes = traffic(run.lower(np.zeros((8, 8, 16), "f2")).compile(), 8)
    schedule = split(3, 5, hops, capacity=5).reversed()
    assert len(shapes) == 2 * schedule.rounds
    assert sent == rows_sent(schedule) * (16 * 2 + 8) + 14 * 4  # and the count of passes


@pytest.mark.parametrize("world", [16, 64, 256, 768])
def test_the_manuals_table(world):
    side = world // 2
    capacity = default_capacity(1024, side)
    cells = [f"{side} + {side}", capacity]
    for hops in (1, 2):
        schedule = split(side, side, hops, capacity)
        sent = rows_sent(schedule) / side * (4096 + 8)
        cells += [schedule.rounds, f"{sent / 1e6:.1f} ({sent / (1024 * 4096):.1f}x)"]
    cells.append(len(split(side, side).grid))
    manual = (Path(__file__).parents[2] / "docs" / "exchange.md").read_text()
    assert f"| {' | '.join(map(str, cells))} |" in manual.splitlines()
