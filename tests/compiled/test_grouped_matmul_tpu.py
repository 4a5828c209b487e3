"""The grouped matmul for a TPU, with no implementation named."""

import pytest

from benchmarks import compilers
from jaxaclnn.dispatch import chips
from jaxaclnn.moe.problem import Combine, Problem
from jaxaclnn.moe.tpu.tiles import default_tiles
from jaxaclnn.moe.weights import described
from tests.compiled import programs
from tests.compiled.grouped_matmul_calls import (
    assert_has_kernels,
    assert_transformed_call_has_kernels,
    call,
    each_transformation,
)

KERNELS = {"grouped_matmul"}
each_chip = pytest.mark.parametrize("chip", compilers.TPUS)


@each_chip
def test_the_vendors_call_at_prefill(chip):
    assert_has_kernels(chip, KERNELS, *call("vendor", 16384))


@each_chip
@pytest.mark.parametrize("size", [None, 128])
def test_decoding_with_256_experts_copies_no_weights_or_scales(chip, size):
    program = assert_has_kernels(chip, KERNELS, *call("vendor", 64, e=256, size=size))
    if programs.compiles_for(chip):
        assert program.memory_analysis().temp_size_in_bytes < 2**20


@each_chip
def test_rows_without_a_combine(chip):
    assert_has_kernels(chip, KERNELS, *call("plain", 20_000, e=256))


@pytest.mark.parametrize(
    ("chip", "options"),
    [
        ("v5e", {"m": 4000, "size": 32}),
        ("v6e", {"m": 4000, "size": 64, "offset": True}),
        ("7x", {"m": 4000, "size": 128, "offset": True}),
        ("7x", {"m": 24000, "size": 32, "offset": True}),
        ("v5p", {"m": 4000, "bits": 8}),
        ("7x", {"m": 4000, "bits": 8, "size": 256}),
        ("v5p", {"m": 4000, "k": 18432, "n": 2048}),
        ("v5e", {"m": 1001, "k": 1000, "n": 1003}),
        ("v6e", {"m": 139, "k": 300, "n": 1064, "size": 100, "offset": True}),
        ("v5e", {"m": 5, "e": 2, "k": 6, "n": 19, "size": 3}),
        ("7x", {"m": 1, "e": 1, "k": 1, "n": 1, "bits": 8}),
    ],
    ids=str,
)
def test_other_weights_and_sizes(chip, options):
    assert_has_kernels(chip, KERNELS, *call("combined", **options))


def fuses(chip, tokens):
    _, x, weights, *_ = call("combined", 8 * tokens)
    problem = Problem(x, described(weights), None, combine=Combine(None, None, tokens))
    return default_tiles(chips.Chip(programs.kind_of(chip)), problem).fuse_combine


@pytest.mark.parametrize("chip", ["v6e", "7x"])
def test_on_both_sides_of_the_largest_fused_combine(chip):
    most = next(tokens for tokens in range(16384, 0, -64) if fuses(chip, tokens))
    assert 4096 <= most < 16384
    for tokens, holds_products in ((most, False), (16384, True)):
        program = assert_has_kernels(chip, KERNELS, *call("combined", 8 * tokens))
        if programs.compiles_for(chip):
            scratch = program.memory_analysis().temp_size_in_bytes
            assert (scratch >= 8 * tokens * 7168 * 4) == holds_products


@each_transformation
def test_transformations(transformation):
    assert_transformed_call_has_kernels("v5e", KERNELS, transformation)
