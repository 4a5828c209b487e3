"""The public types as arguments and results of exported programs."""

import jax
import numpy as np
import pytest

import jaxaclnn
from jaxaclnn import aclnn
from tests.support import assert_close, assert_same_bits, refused

PUBLIC = [getattr(module, name) for module in (jaxaclnn, aclnn) for name in module.__all__]
TUPLES = [x for x in PUBLIC if hasattr(x, "_fields") and x is not jaxaclnn.Choice]


def through_bytes(function, *arguments):
    stored = jax.export.export(jax.jit(function))(*arguments).serialize()
    return jax.export.deserialize(stored).call(*arguments)


def test_quantized_arguments(rng):
    integers, x = rng.integers(-8, 8, (1, 32, 8), "i1"), rng.integers(-9, 9, (2, 32), "i1")
    int8 = jaxaclnn.Int8Weights.from_values(integers, np.ones((1, 1, 8), "f4"))
    int4, mx = (
        jaxaclnn.quantize_int4(np.float32(integers)),
        jaxaclnn.mx_quantize(np.float32(x), axis=1),
    )

    def model(int4, int8, mx):
        return jaxaclnn.grouped_matmul(x, int8, [2]), jaxaclnn.mx_dequantize(mx), (int4, int8, mx)

    product, values, returned = through_bytes(model, int4, int8, mx)
    assert_close(product, np.float64(x) @ integers[0])
    assert_close(values, x)
    assert jax.tree.structure(returned) == jax.tree.structure((int4, int8, mx))
    assert_same_bits(returned, (int4, int8, mx))


@pytest.mark.parametrize("kind", TUPLES)
def test_named_results(kind):
    result = kind(*np.arange(len(kind._fields), dtype="f4"))
    returned = through_bytes(lambda x: x, result)
    assert type(returned) is kind and returned == result


(SIZE,) = jax.export.symbolic_shape("size")
WEIGHTS = np.ones((2, 8, 8), "f4")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.parametrize(
    ("name", "function", "shape"),
    [
        ("query", lambda x: jaxaclnn.varlen_attention(x, x, x, [0, 1]), (SIZE, 2, 8)),
        ("query", lambda x: jaxaclnn.dot_product_attention(x, x, x), (SIZE, 4, 2, 8)),
        ("x", lambda x: jaxaclnn.grouped_matmul(x, WEIGHTS, [1, 1]), (SIZE, 8)),
        ("weights", lambda w: jaxaclnn.grouped_matmul(WEIGHTS[0], w, [1, 1]), (2, 8, SIZE)),
        ("x", lambda x: jaxaclnn.expert_layer(x, [[0]], [[1]], WEIGHTS, WEIGHTS[:, :4]), (SIZE, 8)),
        ("lengths", lambda x: jaxaclnn.lengths_to_offsets(x.astype("i4")), (SIZE,)),
    ],
)
def test_a_symbolic_size_that_cannot_work_is_named(name, function, shape):
    with refused(name):
        jax.export.export(jax.jit(function))(floats(*shape))


def test_a_symbolic_batch_under_vmap_works(rng):
    attend = jax.vmap(lambda x: jaxaclnn.varlen_attention(0 * x, x, x, [0, 4]))
    exported = jax.export.export(jax.jit(attend))(floats(SIZE, 4, 2, 8))
    x = rng.standard_normal((3, 4, 2, 8), "f4")
    assert_close(exported.call(x), np.broadcast_to(x.mean(1, keepdims=True), x.shape))
