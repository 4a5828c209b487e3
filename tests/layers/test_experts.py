"""The expert layer against NumPy float64, and its disaggregated form against one device."""

import functools

import jax
import numpy as np
import pytest

from jaxaclnn import disaggregated_expert_layer, expert_layer, quantize_int4
from tests.moe.oracle import SMALL_TILES
from tests.support import assert_close, assert_trees_close, f64, on_ranks, refused

layer = jax.jit(functools.partial(expert_layer, implementation=SMALL_TILES))


@pytest.fixture
def operands(rng):
    x, up, down = (rng.standard_normal(s, "f4") / 2 for s in ((12, 16), (6, 16, 16), (6, 8, 16)))
    ids, weights = rng.integers(-1, 6, (12, 3)), rng.random((12, 3), "f4")
    ids[5] = -1
    x[5] = weights[5] = np.nan
    return x, ids, weights, up, down


def formula(x, ids, weights, up, down, squeeze=f64):
    out = np.zeros(x.shape)
    for (t, c), expert in np.ndenumerate(ids):
        if expert >= 0:
            gate, linear = np.split(squeeze(x[t]) @ f64(up[expert]), 2)
            hidden = gate / (1 + np.exp(-gate)) * linear
            out[t] += weights[t, c] * squeeze(hidden) @ f64(down[expert])
    return out


def test_float_experts_and_their_gradients(operands, rng):
    x, ids, *rest = operands
    out, pull_back = jax.vjp(lambda x, *rest: layer(x, ids, *rest), x, *rest)
    assert_close(out, formula(*operands))
    d_out = rng.standard_normal(x.shape, "f4")
    for place, gradient in zip((0, 2, 3, 4), pull_back(d_out), strict=True):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        ahead, behind = (
            formula(*operands[:place], operands[place] + sign * step, *operands[place + 1 :])
            for sign in (1, -1)
        )
        slope = ((ahead - behind) * d_out).sum() / 2
        assert (f64(gradient) * step).sum() == pytest.approx(slope, rel=1e-4)


def test_quantized_experts(operands):
    def through_int8(row):
        step = np.abs(f64(row)).max() / 127
        return np.round(row / step) * step

    packed = [quantize_int4(w, group_size=8) for w in operands[3:]]
    want = formula(*operands[:3], *(w.dequantize() for w in packed), through_int8)
    assert_close(layer(*operands[:3], *packed), want)


def split_layer(x, ids, weights, up, down):
    """Two attention ranks and three FFN ranks, each given NaN or junk for the other's job."""

    def spread(array, ranks, before, after):
        parts = array.reshape(ranks, -1, *array.shape[1:])
        junk = np.nan if array.dtype.kind == "f" else 1
        widths = [(before, after)] + [(0, 0)] * array.ndim
        return jax.numpy.pad(parts, widths, constant_values=junk)

    tokens = jax.tree.map(lambda a: spread(a, 2, 0, 3), (x, ids, weights))
    experts = jax.tree.map(lambda a: spread(a, 3, 2, 0), (up, down))
    options = {"num_experts": 6, "num_attention_ranks": 2, "implementation": SMALL_TILES}
    one_rank = functools.partial(disaggregated_expert_layer, axis_name="ranks", **options)
    return on_ranks(one_rank, 5)(*tokens, *experts)[:2].reshape(x.shape)


def test_split_quantized_experts_equal_one_device(operands):
    call = (*operands[:3], *(quantize_int4(w, group_size=8) for w in operands[3:]))
    assert_close(split_layer(*call), layer(*call), 1e-6)


def test_split_float_experts_equal_one_device_gradients_too(operands):
    x, ids, *rest = operands

    def value_and_gradients(function):
        total = jax.value_and_grad(lambda xs: (function(xs[0], ids, *xs[1:]) ** 2).sum())
        return jax.jit(total)((x, *rest))

    assert_trees_close(value_and_gradients(split_layer), value_and_gradients(layer))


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
