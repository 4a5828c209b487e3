"""Quantized weights and adapters on a mesh: results, gradients and the splits that are refused."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax import P

from jaxaclnn import LowRank, expert_layer, grouped_matmul
from jaxaclnn.core import compat
from tests.layers import dense
from tests.layers.dense import Bases, Trained, both_passes
from tests.moe import oracle
from tests.sharding.meshes import (
    AUTO,
    EXPLICIT,
    SUMS,
    collectives,
    each_kind,
    grid,
    place,
    with_gradients,
)
from tests.sharding.test_experts import SPLITS
from tests.support import assert_close, assert_same_bits, assert_trees_close, f64, refused

pytestmark = [pytest.mark.extended, pytest.mark.costly]

MIXED = "mxfp4", "int4", "nvfp4"
SIZES = [2, 0, 6]


def matrix_specs(weights, experts, rows, columns):
    """An axis of 1, such as that of a factor, is whole."""
    if isinstance(weights, LowRank):
        base = matrix_specs(weights.base, experts, rows, columns)
        return LowRank(base, P(experts, rows), P(experts, None, columns))
    return jax.tree.map(lambda x: P(experts, rows if x.shape[1] > 1 else None, columns), weights)


def specs(trained, bases, tokens=None, experts=None, inner=None):
    """Those of `dense.call`'s arrays. The shared experts are whole."""
    axes = [(experts, None, inner)] * 2 + [(experts, inner, None)] + [(None,) * 3] * 2

    def each(matrices):
        return Bases(*(matrix_specs(x, *own) for x, own in zip(matrices, axes, strict=True)))

    rows, biases = P(tokens), ((P(experts, inner),) * 2, P(experts))
    return Trained(rows, rows, *biases, each(trained.adapters)), rows, each(bases)


def draw(rng, kinds=MIXED, rank=3):
    return dense.draw(rng, kinds, rank=rank, experts=4, inner=128, tokens=16)


def layer(*arrays, **options):
    return dense.call(expert_layer, *arrays, **{"quantize_activations": False} | options)


CASES = [
    *((EXPLICIT, name, False) for name in SPLITS),
    (AUTO, "tokens_and_inner", False),
    (AUTO, "tokens_and_inner", True),
    (AUTO, "exchange", True),
    (EXPLICIT, "inner", True),
]


@pytest.mark.parametrize(("kind", "name", "is_named"), CASES)
def test_the_layers_gradients(kind, name, is_named, rng):
    split, allowed = SPLITS[name]
    kinds = (*MIXED, "fp8", "fp8") if name == "exchange" else MIXED
    trained, ids, bases, real = draw(rng, kinds)
    arrays = place(grid(kind), (trained, ids, bases), specs(trained, bases, **split))
    step = both_passes(functools.partial(layer, split=split if is_named else None))
    got, kinds = collectives(step, *arrays)
    assert_trees_close(got, both_passes(dense.formula)(trained, ids, real))
    if name != "exchange_and_inner" or compat.KEEPS_UNMAPPED_SPLITS:
        assert kinds <= allowed


@pytest.mark.parametrize("name", ["inner", "exchange"])
def test_adapters_may_be_whole_beside_a_split_base(name, rng):
    trained, ids, bases, real = draw(rng)
    own, *others = specs(trained, bases, **SPLITS[name][0])
    arrays = place(grid(), (trained, ids, bases), (own._replace(adapters=P()), *others))
    assert_trees_close(both_passes(layer)(*arrays), both_passes(dense.formula)(trained, ids, real))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("kind", "name"), [(EXPLICIT, "exchange"), (EXPLICIT, "inner"), (AUTO, "tokens_and_inner")]
)
def test_a_zero_b_keeps_the_bases_bits(kind, name, rng):
    trained, ids, bases, _ = draw(rng)

    def run(trained):
        arrays = place(grid(kind), (trained, ids, bases), specs(trained, bases, **SPLITS[name][0]))
        return jax.jit(functools.partial(layer, quantize_activations=None))(*arrays)

    plain = trained._replace(adapters=Bases(None, None, None))
    assert_same_bits(run(dense.with_zero_b(trained)), run(plain))


@pytest.mark.parametrize("name", ["tokens", "tokens_and_inner"])
def test_gradients_inside_a_hand_written_shard_map(name, rng):
    trained, ids, bases, real = draw(rng, ["fp8", "mxfp4", "nvfp4"])
    split = SPLITS[name][0]

    def part(trained, *rest):
        out = layer(trained._replace(down_bias=None), *rest)
        return jax.lax.psum(out, "model") if "inner" in split else out

    def plain(trained, *rest):
        return dense.formula(trained._replace(down_bias=0 * trained.down_bias), *rest)

    given = specs(trained, bases, **split)
    mapped = jax.shard_map(part, mesh=grid(AUTO), in_specs=given, out_specs=given[1])
    got = both_passes(mapped)(trained, ids, bases)
    assert_trees_close(got, both_passes(plain)(trained, ids, real))


@each_kind
def test_gradients_that_do_not_exist_raise(kind, rng):
    trained, ids, bases, _ = draw(rng, ["int4"] * 3, rank=0)
    given = specs(trained, bases, **SPLITS["tokens_and_inner"][0])
    trained, ids, bases = place(grid(kind), (trained, ids, bases), given)

    def total(x, scale, **options):
        down = dataclasses.replace(bases.down, scale=scale)
        return layer(trained._replace(x=x), ids, bases._replace(down=down), **options).sum()

    with pytest.raises(NotImplementedError, match="A quantized weight has no gradient"):
        jax.jit(jax.grad(total, 1)).trace(trained.x, bases.down.scale)
    with pytest.raises(NotImplementedError, match="quantize_activations=False"):
        rounded = functools.partial(total, quantize_activations=None)
        jax.jit(jax.grad(rounded)).trace(trained.x, bases.down.scale)


WEIGHTS = {
    "mxfp4": lambda rng: oracle.draw_fp4(rng, "mxfp4", (3, 128, 32)),
    "nvfp4": lambda rng: oracle.draw_fp4(rng, "nvfp4", (3, 128, 32)),
    "fp8_blocks": lambda rng: oracle.draw_fp8(rng, (3, 128, 12), 16),
    "fp8_channels": lambda rng: oracle.draw_fp8(rng, (3, 100, 12), 100),
}


@each_kind
@pytest.mark.parametrize("axis", ["k", "n"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_grouped_matmul_with_an_adapter(kind, axis, name, rng):
    base, real = WEIGHTS[name](rng)
    weights, (_, k, n) = oracle.with_adapter(rng, base, 3), base.shape
    x, d_out = rng.standard_normal((9, k), "f4"), rng.standard_normal((9, n), "f4")
    rows, columns = ("model", None) if axis == "k" else (None, "model")
    given = P(None, columns), P(None, rows), matrix_specs(weights, None, rows, columns)

    def step(multiply, d_out, x, weights):
        floats = x, weights.a, weights.b
        return with_gradients(multiply)(d_out, floats, weights.base)

    def adapted(x, a, b, base):
        return grouped_matmul(x, LowRank(base, a, b), SIZES)

    def merged(x, a, b, base):
        return grouped_matmul(x, base + a @ b, SIZES, implementation="reference")

    arrays = place(grid(kind), (d_out, x, weights), given)
    got, kinds = collectives(functools.partial(step, adapted), *arrays)
    floats = dataclasses.replace(weights, base=np.float32(real))
    assert_trees_close(got, step(merged, d_out, x, floats))
    assert kinds <= SUMS


UNCUT = {  # whose k does not go into 4 sets of whole, equal groups
    "one_fp4_group": lambda rng, n: oracle.draw_fp4(rng, "mxfp4", (3, 32, n)),
    "a_short_fp8_group": lambda rng, n: oracle.draw_fp8(rng, (3, 56, n), 16),
}


@each_kind
@pytest.mark.parametrize("name", UNCUT)
def test_a_split_that_would_change_the_groups_is_refused_or_gathered(kind, name, rng):
    weights, real = UNCUT[name](rng, 8)
    x = rng.standard_normal((9, real.shape[1]), "f4")
    given = P(None, "model"), matrix_specs(weights, None, "model", None)
    arrays = place(grid(kind), (x, weights), given)
    multiply = jax.jit(functools.partial(grouped_matmul, group_sizes=SIZES))
    if kind == AUTO:
        assert_close(multiply(*arrays), oracle.matmul(f64(x), real, SIZES))
    else:
        with refused("weights"):
            multiply(*arrays)


@pytest.mark.parametrize("name", UNCUT)
@pytest.mark.parametrize("where", ["routed", "shared"])
def test_a_named_split_that_would_change_the_groups_is_refused(name, where, rng):
    down = UNCUT[name](rng, 8)[0]
    uncut = (np.ones((3, 8, down.shape[1]), "f4"),) * 2, down
    floats = (np.ones((3, 8, 8), "f4"),) * 2, np.ones((3, 8, 8), "f4")
    routed, shared = (uncut, floats) if where == "routed" else (floats, uncut)
    tokens = np.ones((1, 8), "f4"), [[0]], [[1.0]]
    with jax.set_mesh(grid(AUTO)), refused("split"):
        expert_layer(*tokens, *routed, shared_experts=shared, split={"inner": "model"})


def test_a_named_split_heeds_the_words_of_both_gate_and_up(rng):
    gate, up = (oracle.draw_weights(rng, kind, (1, 32, 8))[0] for kind in ("fp8", "mxfp4"))
    call = np.ones((1, 32), "f4"), [[0]], [[1.0]], (gate, up), np.ones((1, 8, 32), "f4")
    with jax.set_mesh(grid(AUTO)), refused("split"):
        expert_layer(*call, split={"inner": "model"})
