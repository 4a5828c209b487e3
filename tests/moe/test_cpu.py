"""What holds on the CPU back end alone. tests/cpu varies the number of threads."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import expert_layer, grouped_matmul, grouped_matmul_finalize_routing
from tests.backends import cpu_params
from tests.moe.oracle import FORMATS, draw_rows, draw_weights
from tests.support import assert_same_bits

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        *((kind, kind) for kind in ("int4", "int8", "mxfp4", "nvfp4", np.float32, jnp.bfloat16)),
        *itertools.product(FORMATS, (np.float32, jnp.bfloat16)),
    ],
)
def test_a_tokens_bits_do_not_depend_on_the_batch(backend, kind, rows, rng):
    """An expert with few rows and one with many take different loops."""
    tokens, experts, k = 230, 3, 384
    weights, _ = draw_weights(rng, kind, (experts, k, 296), groups=3, offset=True)
    x = draw_rows(rng, rows, (tokens, k))
    x_scale, routing_weights = rng.standard_normal((2, experts, tokens), "f4")

    def first(count):
        """The first `count` tokens, each sent to every expert."""
        index = np.tile(np.arange(count), experts)
        options = {"x_scale": x_scale[:, :count].ravel(), "implementation": backend}
        options |= {"routing_weights": routing_weights[:, :count].ravel(), "num_rows": count}
        return grouped_matmul_finalize_routing(
            x[index], weights, [count] * experts, index, **options
        )

    together = np.asarray(first(tokens))
    for count in (1, 2, 5, 9, 20):
        assert_same_bits(first(count), together[:count])


@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize(
    ("kind", "rows"),
    [("int8", "int8"), ("fp8", jnp.bfloat16), (np.float32,) * 2, (jnp.bfloat16,) * 2],
)
def test_a_rows_bits_do_not_depend_on_its_place_at_odd_sizes(backend, kind, rows, rng):
    weights, _ = draw_weights(rng, kind, (2, 531, 77))
    x = draw_rows(rng, rows, (300, 531))
    multiply = jax.jit(lambda *call: grouped_matmul(*call, implementation=backend))
    together = np.asarray(multiply(x, weights, np.int32([0, 300])))
    for count in (1, 2, 3, 7, 20, 193):
        order, own = rng.permutation(300), slice(5, 5 + count)
        got = multiply(x[order], weights, np.int32([5, count]))
        assert_same_bits(np.asarray(got)[own], together[order[own]])


@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize(("kind", "top"), [(np.float32, 3), ("int8", 4)])
def test_a_tokens_bits_do_not_depend_on_the_batch_in_a_layer(backend, kind, top, rng):
    """The activation, the rounding to int8 and the biases are XLA's."""
    tokens, experts, width, inner = 513, 6, 67, 37

    def matrices(count):
        shapes = (count, width, 2 * inner), (count, inner, width)
        return tuple(draw_weights(rng, kind, shape)[0] for shape in shapes)

    routed, options = matrices(experts), {"shared_experts": matrices(1)}
    options["up_bias"] = rng.standard_normal((experts, 2 * inner), "f4")
    options["down_bias"] = 1e4 * rng.standard_normal((experts, width), "f4")
    layer = jax.jit(lambda *call, **more: expert_layer(*call, **more, implementation=backend))
    ids = rng.random((tokens, experts)).argsort(1)[:, :top]
    call = 0.1 * rng.standard_normal((tokens, width), "f4"), ids, rng.random(ids.shape, "f4")
    together = np.asarray(layer(*call, *routed, **options))
    for count in (1, 1, 1, 7):
        some = rng.permutation(tokens)[:count]
        assert_same_bits(layer(*(x[some] for x in call), *routed, **options), together[some])
