"""What users pickled with the first release still opens whole, and works.

The files under stored/ were written by commit 3c8bb2a from the arrays below, and must never be
written anew. Their leaves are NumPy's, since a pickled `jax.Array` names JAX's private functions.
"""

import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxaclnn import (
    AclnnError,
    Int4Weights,
    Int8Weights,
    MXArray,
    from_arrays,
    grouped_matmul,
    mx_dequantize,
    mx_matmul_add,
    to_arrays,
)
from tests.moe.stored_forms import STORED_FORMS
from tests.mx import oracle
from tests.support import assert_close, assert_same_bits, f64, refused, stack

INTEGERS = np.arange(64).reshape(2, 4, 8) * 5 % 16 - 8
SCALE = np.arange(32).reshape(2, 2, 8) / 4 + 1
OFFSET = SCALE - 3
VALUES = (np.arange(80).reshape(2, 40) % 7 - 3) * [[1], [64]]


def opened(name, kind):
    stored = pickle.loads((Path(__file__).with_name("stored") / f"{name}.pickle").read_bytes())
    assert type(stored) is kind
    # A field that was added since needs a default, and none may have been dropped or renamed.
    fields = [field.name for field in dataclasses.fields(kind)]
    assert set(vars(stored)) <= set(fields) and all(hasattr(stored, name) for name in fields)
    return stored


@pytest.mark.parametrize(
    ("name", "kind", "integers"),
    [("int4_weights", Int4Weights, INTEGERS), ("int8_weights", Int8Weights, 15 * INTEGERS)],
    ids=["int4", "int8"],
)
def test_weights(name, kind, integers, rng):
    weights = opened(name, kind)
    real = integers * SCALE.repeat(2, 1) + OFFSET.repeat(2, 1)
    assert weights.shape == real.shape
    np.testing.assert_array_equal(weights.unpack(), integers)
    np.testing.assert_array_equal(weights.dequantize(), real)
    x = rng.integers(-128, 128, (5, 4), "i1")
    want = np.concatenate([f64(x[:2]) @ real[0], f64(x[2:]) @ real[1]])
    assert_close(jax.jit(grouped_matmul)(x, weights, np.int32([2, 3])), want)


def test_an_mx_array():
    x = opened("mx_array", MXArray)
    assert (x.axis, x.shape, x.elements.dtype) == (1, (2, 40), jnp.float8_e5m2)
    np.testing.assert_array_equal(oracle.values(x), VALUES)
    np.testing.assert_array_equal(jax.jit(mx_dequantize)(x), VALUES)
    columns = MXArray(x.elements.T, x.scales.T)
    assert_close(mx_matmul_add(np.ones((2, 2), "f4"), columns, columns), 1 + VALUES @ VALUES.T)


@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [
        ("int4_weights", Int4Weights, ["offset", "packed", "scale"]),
        ("int8_weights", Int8Weights, ["offset", "scale", "values"]),
        ("mx_array", MXArray, ["float8_e5m2_axis_1", "scales"]),
    ],
)
def test_plain_arrays_keep_their_keys_and_need_no_target(name, kind, keys):
    x = opened(name, kind)
    assert sorted(to_arrays(x)) == [f"{kind.__name__}.{key}" for key in keys]
    other = dataclasses.replace(x, **{"axis": -1} if kind is MXArray else {"offset": None})
    for saved in (x, other, stack([x, x])):
        stored = safetensors.numpy.save(jax.device_get(to_arrays(saved)))
        loaded = from_arrays(safetensors.numpy.load(stored))
        assert jax.tree.structure(loaded) == jax.tree.structure(saved)
        assert_same_bits(loaded, saved)

    arrays = to_arrays(x)
    for spoiled in (
        arrays | {"bias": SCALE},
        {key: part for key, part in arrays.items() if "scale" not in key},
        jax.tree.map(np.float32, arrays),
    ):
        with refused("tree"):
            from_arrays(spoiled)
    with pytest.raises(AclnnError, match=r"tree\['up'\]"):
        to_arrays({"up": jax.tree.map(np.float32, x)})


@pytest.mark.parametrize(
    ("form", "keys"),
    [
        ("mxfp4", "Fp4Weights.packed Fp4Weights.scale_float8_e8m0fnu"),
        ("nvfp4", "Fp4Weights.factor Fp4Weights.packed Fp4Weights.scale_float8_e4m3fn"),
        ("nvfp4_divisor", "Fp4Weights.divisor Fp4Weights.packed Fp4Weights.scale_float8_e4m3fn"),
        ("fp8", "Fp8Weights.scale Fp8Weights.values"),
        ("fp8_float16", "Fp8Weights.scale Fp8Weights.values"),
        ("fp8_bfloat16", "Fp8Weights.scale_bfloat16 Fp8Weights.values"),
        ("fp8_e8m0", "Fp8Weights.scale_float8_e8m0fnu Fp8Weights.values"),
    ],
)
def test_the_keys_of_fp4_and_fp8_weights(form, keys, rng):
    assert sorted(to_arrays(STORED_FORMS[form](rng, (1, 32, 8))[0])) == keys.split()
