"""The expert layer against NumPy float64, and its disaggregated form against one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxaclnn import (
    GroupedMatmulTiles,
    disaggregated_expert_layer,
    expert_layer,
    quantize_int4,
    quantize_int8,
    swiglu,
)
from tests.backends import cpu_params
from tests.moe.harness import SMALL_TILES
from tests.support import (
    assert_close,
    assert_same_bits,
    assert_trees_close,
    f64,
    mesh,
    on_ranks,
    refused,
)

layer = jax.jit(functools.partial(expert_layer, implementation=SMALL_TILES))
ONE_TILE = GroupedMatmulTiles((4,))  # the quickest to compile


@pytest.fixture
def operands(rng):
    x, up, down = (rng.standard_normal(s, "f4") / 2 for s in ((12, 16), (6, 16, 16), (6, 8, 16)))
    ids, weights = rng.integers(-1, 6, (12, 3)), rng.random((12, 3), "f4")
    ids[5] = -1
    x[5] = weights[5] = np.nan
    return x, ids, weights, up, down


def formula(x, ids, weights, up, down, squeeze=f64, biases=None):
    out = np.zeros(x.shape)
    up_bias, down_bias = biases or np.zeros((2, len(up)))
    for (t, c), expert in np.ndenumerate(ids):
        if expert >= 0:
            gate, linear = np.split(squeeze(x[t]) @ f64(up[expert]) + up_bias[expert], 2)
            hidden = gate / (1 + np.exp(-gate)) * linear
            out[t] += weights[t, c] * (squeeze(hidden) @ f64(down[expert]) + down_bias[expert])
    return out


@pytest.fixture
def biases(rng):
    return tuple(rng.standard_normal((2, 6, 16), "f4"))


@pytest.mark.parametrize("form", ["plain", "biases", "pairs"])
def test_float_experts_and_their_gradients(form, operands, biases, rng):
    x, ids, *rest = operands
    floats = x, *rest, *(() if form == "plain" else biases)

    def ours(x, weights, up, down, up_bias=None, down_bias=None):
        if form == "pairs":
            up, up_bias = (jnp.split(whole, 2, axis=-1) for whole in (up, up_bias))
        return layer(x, ids, weights, up, down, up_bias=up_bias, down_bias=down_bias)

    def exact(x, weights, up, down, *biases):
        return formula(x, ids, weights, up, down, biases=biases)

    out, pull_back = jax.vjp(ours, *floats)
    assert_close(out, exact(*floats))
    d_out = rng.standard_normal(x.shape, "f4")
    for place, gradient in enumerate(pull_back(d_out)):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        ahead, behind = (
            exact(*floats[:place], floats[place] + sign * step, *floats[place + 1 :])
            for sign in (1, -1)
        )
        slope = ((ahead - behind) * d_out).sum() / 2
        assert (f64(gradient) * step).sum() == pytest.approx(slope, rel=1e-4)


def test_nan_reaches_only_the_biases_of_its_tokens_experts(operands, biases):
    x, ids, *rest = operands
    ids[0], ids[ids == 4] = (1, 2, -1), 3
    d_out = np.ones_like(x)
    d_out[[0, 5]] = biases[0][4] = biases[1][4] = np.nan  # a token, padding, an idle expert
    out, pull_back = jax.vjp(
        lambda up, down: layer(x, ids, *rest, up_bias=up, down_bias=down), *biases
    )
    assert np.isfinite(out).all()
    for gradient in pull_back(d_out):
        assert np.isnan(gradient).any(1).nonzero()[0].tolist() == [1, 2]
        assert not gradient[4].any()


@pytest.mark.optimized
@pytest.mark.parametrize("implementation", [ONE_TILE, *cpu_params()])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_hidden_rows_beyond_float16(dtype, implementation):
    up, down = np.full((1, 8, 16), 37.5, dtype), np.full((1, 8, 8), 2**-13, dtype)
    out = expert_layer(
        np.ones((1, 8), "f2"), [[0]], [[1.0]], up, down, implementation=implementation
    )
    assert out.dtype == np.float16
    assert_close(out, np.full((1, 8), 8 * 300**2 / 2**13), 1e-3)


def through_int8(row):
    step = np.abs(f64(row)).max() / 127
    return np.round(row / step) * step


def test_quantized_experts(operands, biases):
    packed = [quantize_int4(w, group_size=8) for w in operands[3:]]
    floats = *operands[:3], *(w.dequantize() for w in packed)
    assert_close(layer(*operands[:3], *packed), formula(*floats, through_int8))
    pair = [quantize_int4(half, group_size=8) for half in np.split(operands[3], 2, axis=2)]
    given = {"up_bias": np.split(biases[0], 2, axis=1), "down_bias": biases[1]}
    got = layer(*operands[:3], pair, packed[1], **given)
    assert_close(got, formula(*floats, through_int8, biases))


def split_layer(x, ids, weights, up, down, shared_experts=None, split=(2, 3), **options):
    """Attention ranks and FFN ranks, each given NaN or junk for the other's job."""
    attention, ffn = split

    def spread(array, ranks, before, after):
        junk = np.nan if array.dtype.kind == "f" else 1
        rest = [(0, 0)] * (array.ndim - 1)
        parts = jnp.pad(array, [(0, -len(array) % ranks), *rest], constant_values=junk)
        parts = parts.reshape(ranks, -1, *array.shape[1:])
        return jnp.pad(parts, [(before, after), (0, 0), *rest], constant_values=junk)

    tokens = jax.tree.map(lambda a: spread(a, attention, 0, ffn), (x, ids, weights))
    biases = {name: options.pop(name, None) for name in ("up_bias", "down_bias")}
    experts = jax.tree.map(lambda a: spread(a, ffn, attention, 0), (biases, up, down))
    options |= {"num_experts": 6, "num_attention_ranks": attention}
    options.setdefault("implementation", ONE_TILE)

    def one_rank(x, ids, weights, biases, up, down):
        extras = {"axis_name": "ranks", "shared_experts": shared_experts, **biases}
        return disaggregated_expert_layer(x, ids, weights, up, down, **extras, **options)

    return on_ranks(one_rank, sum(split))(*tokens, *experts)[:attention].reshape(x.shape)


@pytest.fixture
def shared(rng):
    return tuple(rng.standard_normal(s, "f4") / 2 for s in ((2, 16, 8), (2, 4, 16)))


def with_shared(x, ids, weights, up, down, shared, squeeze=f64):
    live = (ids != -1).any(1, keepdims=True)
    everyone = np.where(live, np.arange(2), -1), np.ones((len(x), 2))
    return formula(x, ids, weights, up, down, squeeze) + formula(x, *everyone, *shared)


@pytest.mark.optimized
@pytest.mark.parametrize("implementation", [ONE_TILE, *cpu_params()])
def test_split_quantized_experts_give_one_devices_bits(operands, implementation):
    call = (*operands[:3], *(quantize_int4(w, group_size=8) for w in operands[3:]))
    split, whole = (
        jax.jit(functools.partial(function, implementation=implementation))(*call)
        for function in (split_layer, expert_layer)
    )
    assert_same_bits([split], [whole])


def test_split_float_experts_equal_one_device_gradients_too(operands, shared):
    x, ids, *rest = operands
    ids[2] = 6, -7, 99  # no padding, so the shared experts still serve it

    def value_and_gradients(function):
        def loss(x, weights, up, down, shared):
            out = function(x, ids, weights, up, down, shared_experts=shared)
            return (out**2).sum(), out

        return jax.jit(jax.grad(loss, range(5), has_aux=True))(x, *rest, shared)

    gradients, out = value_and_gradients(layer)
    assert_close(out, with_shared(x, np.where(ids > 5, -2, ids), *rest, shared))
    split = functools.partial(split_layer, split=(3, 4), capacity=2, hops=2)
    assert_trees_close(value_and_gradients(split), (gradients, out))


def test_split_experts_with_biases_equal_one_device_gradients_too(operands, biases):
    def value_and_gradients(function):
        def loss(weights, up_bias, down_bias):
            given = {"up_bias": up_bias, "down_bias": down_bias}
            out = function(*operands[:2], weights, *operands[3:], **given)
            return (out**2).sum(), out

        return jax.jit(jax.grad(loss, range(3), has_aux=True))(operands[2], *biases)

    assert_trees_close(value_and_gradients(split_layer), value_and_gradients(layer))


def test_quantized_experts_with_float_shared_ones_in_micro_batches(operands, shared):
    packed = [quantize_int4(w, group_size=8) for w in operands[3:]]
    want = with_shared(*operands[:3], *(w.dequantize() for w in packed), shared, through_int8)
    split = functools.partial(split_layer, split=(4, 1), micro_batches=2, capacity=2)
    assert_close(jax.jit(split)(*operands[:3], *packed, shared), want)


def test_tokens_sent_as_int8_to_float_experts_that_only_ffn_ranks_run(operands):
    ranks = []

    def activation(hidden):
        jax.debug.callback(lambda rank: ranks.append(int(rank)), jax.lax.axis_index("ranks"))
        return swiglu(hidden)

    x, *rest = operands
    values, scale = map(f64, quantize_int8(x))
    split = functools.partial(split_layer, split=(1, 2), send_int8=True, activation=activation)
    traced = jax.jit(split).trace(*operands)
    assert_close(traced.lower().compile()(*operands), formula(values * scale[:, None], *rest))
    jax.effects_barrier()
    assert sorted(ranks) == [1, 2]
    steps = steps_of_a_rank(traced.jaxpr)
    assert [step.primitive.name for step in steps if multiplies(step)] == ["cond"]
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.eval_shape(jax.grad(lambda x: split(x, *rest).sum()), x)


def test_no_gradient_is_summed_in_a_branch_that_some_ranks_skip(operands, shared):
    """Ranks that took the branch would wait for the others for ever."""

    def loss(shared, gain):
        activation = swiglu if gain is None else lambda hidden: gain * swiglu(hidden)
        return split_layer(*operands, shared, activation=activation).sum()

    for gain in (None, 2.0):
        steps = list(nested(jax.make_jaxpr(jax.grad(loss, (0, 1)))(shared, gain).eqns))
        branches = [step for step in steps if step.primitive.name == "cond"]
        assert any(step.primitive.name.startswith("psum") for step in steps)
        assert not any(step.primitive.name.startswith("psum") for step in nested(branches))


def nested(steps):
    for step in steps:
        yield step
        for inner in jax.tree.leaves(list(step.params.values())):
            yield from nested(getattr(inner, "eqns", ()))


def steps_of_a_rank(program):
    (mapped,) = (step for step in nested(program.eqns) if step.primitive.name == "shard_map")
    return mapped.params["jaxpr"].eqns


def multiplies(step):
    return any(inner.primitive.name == "dot_general" for inner in nested([step]))


def permutes(step):
    return [inner for inner in nested([step]) if inner.primitive.name == "ppermute"]


@pytest.mark.parametrize("quantized", [False, True])
def test_a_micro_batchs_exchange_waits_for_no_other_ones_experts(operands, quantized):
    packed = [jax.eval_shape(quantize_int4, w) if quantized else w for w in operands[3:]]
    program = jax.make_jaxpr(functools.partial(split_layer, micro_batches=3))(
        *operands[:3], *packed
    )
    steps = steps_of_a_rank(program)
    needs, ancestors = {}, []
    for number, step in enumerate(steps):
        ancestors.append(set().union(*(needs.get(id(value), ()) for value in step.invars)))
        needs |= {id(value): ancestors[number] | {number} for value in step.outvars}

    experts = [number for number, step in enumerate(steps) if multiplies(step)]
    exchanges = [number for number, step in enumerate(steps) if permutes(step)]
    assert len(experts) == 3
    for out, work, back in zip(exchanges[:3], experts, exchanges[3:], strict=True):
        before = [ancestors[number] & {*experts, *exchanges} for number in (out, work, back)]
        assert before == [set(), {out}, {out, work}]
        assert any(sent.invars[0].aval.dtype == "i1" for sent in permutes(steps[out])) == quantized


def test_every_rank_with_both_jobs_on_one_axis_of_two(operands):
    options = {"axis_name": "ranks", "num_experts": 6, "implementation": ONE_TILE}
    tokens = P(("copies", "ranks"))
    whole = jax.shard_map(
        functools.partial(disaggregated_expert_layer, **options),
        mesh=mesh(copies=2, ranks=3),
        in_specs=(tokens,) * 3 + (P("ranks"),) * 2,
        out_specs=tokens,
    )
    assert_close(jax.jit(whole)(*operands), formula(*operands))


def test_no_tokens(operands, shared):
    options = {"axis_name": "ranks", "num_experts": 6, "num_attention_ranks": 1, "micro_batches": 2}
    empty = *(a[:0] for a in operands[:3]), *operands[3:]

    def rows(_):
        split = disaggregated_expert_layer(*empty, shared_experts=shared, **options)
        return jnp.zeros(split.shape + layer(*empty, shared_experts=shared).shape)

    assert jax.eval_shape(on_ranks(rows, 2), np.zeros(2)).shape == (2, 0, 16, 0, 16)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("micro_batches", 0),
        ("send_int8", "yes"),
        ("hops", 0),
        ("shared_experts", np.ones((1, 16, 8))),
        ("shared_experts", (np.ones((1, 15, 8)), np.ones((1, 4, 16)))),
        ("shared_experts", (np.ones((1, 16, 8)), np.ones((2, 4, 16)))),
        ("shared_experts", (np.ones((1, 16, 8)), np.ones((1, 5, 16)))),
    ],
)
def test_refusals_of_the_split_layer(operands, name, value):
    with refused(name):
        jax.eval_shape(functools.partial(split_layer, **{name: value}), *operands)


def test_refusals(operands):
    x, ids, weights, up, down = operands
    for name, call in [
        ("x", (x[:, :3], ids, weights, up, down)),
        ("expert_ids", (x, ids[:3], weights, up, down)),
        ("down", (x, ids, weights, up, down[:3])),
        ("down", (x, ids, weights, up, up)),
    ]:
        with refused(name):
            layer(*call)


def test_refusals_of_biases_and_pairs(operands, biases):
    *tokens, up, down = operands
    pair, halves = np.split(up, 2, axis=2), np.split(biases[0], 2, axis=1)
    for name, matrices, given in [
        ("up_bias", up, {"up_bias": halves[0]}),
        ("up_bias", up, {"up_bias": halves}),
        ("up_bias", pair, {"up_bias": biases[0]}),
        ("down_bias", up, {"down_bias": biases[1][:5]}),
        ("up", (pair[0], up), {}),
        ("up", (pair[0], jax.eval_shape(quantize_int4, pair[1])), {}),
    ]:
        with refused(name):
            jax.eval_shape(layer, *tokens, matrices, down, **given)
