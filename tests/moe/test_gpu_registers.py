"""The GPU kernel's two inline steps, which the interpreter replaces with their meanings.

Here their register forms run on plain numbers for each of a warpgroup's threads, which get their
values by Mosaic's own layouts.
"""

import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = [pytest.mark.stand_in("interpreter"), pytest.mark.sampled]


@pytest.fixture
def registers():
    from jaxaclnn.moe.gpu import registers  # which an old jax cannot import

    return registers


@pytest.fixture
def on_numbers(registers):
    def select_bytes(low, high, picks):
        octets = (int(low) | int(high) << 32).to_bytes(8, "little")
        return int.from_bytes([octets[picks >> 4 * i & 7] for i in range(4)], "little")

    return registers.Instructions(
        select_bytes,
        shift_left=lambda word, bits: word << bits & 0xFFFFFFFF,
        mask=lambda word, bits: word & bits,
        element=lambda pair, place: pair.item()[place],
        join=tuple,
    )


def by_thread(array, layout):
    """[128 threads, registers, the values in a register]."""
    layout, array = layout.to_mgpu(), np.asarray(array)
    for tile in layout.tiling.tiles:
        kept, cut = array.shape[: -len(tile)], array.shape[-len(tile) :]
        pairs = [n for size, part in zip(cut, tile, strict=True) for n in (size // part, part)]
        places = range(len(kept), len(kept) + len(pairs))
        order = *range(len(kept)), *places[::2], *places[1::2]
        array = array.reshape(*kept, *pairs).transpose(order)
    threads = *layout.warp_dims, *layout.lane_dims
    array = np.moveaxis(array, (*threads, layout.vector_dim), (*range(len(threads)), -1))
    return np.ascontiguousarray(array).reshape(128, -1, layout.vector_length)


@pytest.mark.parametrize("planes", [2, 4])
@pytest.mark.parametrize("kept", [range(64), range(32), range(32, 64)], ids=str)
def test_unpack(registers, on_numbers, planes, kept, rng):
    layouts = registers.plgpu.Layout
    halfwords = rng.integers(-(2**15), 2**15, (64, 64), "i2")
    meaning = registers.unpack(jnp.asarray(halfwords), planes, kept, interpret=True)
    want = np.stack([by_thread(plane, layouts.WGMMA_8BIT).view("u4") for plane in meaning], 1)
    threads = by_thread(halfwords, layouts.WGMMA).view("u4")
    got = [registers.unpack_registers(words, planes, kept, on_numbers) for words in threads]
    np.testing.assert_array_equal(np.array(got, "u4").reshape(want.shape), want)


@pytest.mark.parametrize("planes", [2, 4])
def test_interleave(registers, on_numbers, planes, rng):
    sums = rng.integers(-(2**31), 2**31, (planes, 64, 24), "i4")
    meaning = registers.interleave(list(jnp.asarray(sums)), planes, interpret=True)
    want = np.stack([by_thread(strip, registers.strip_layout(planes)) for strip in meaning], 1)
    pairs = [by_thread(plane, registers.plgpu.Layout.WGMMA).view("i4,i4") for plane in sums]
    got = [
        [strip.tolist() for strip in registers.interleave_registers(own, on_numbers)]
        for own in zip(*pairs, strict=True)
    ]
    np.testing.assert_array_equal(np.reshape(got, want.shape), want)
