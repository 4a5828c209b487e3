"""JAX's own checks for NaN and infinities."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jaxaclnn import aclnn, dot_product_attention, flax_attention, varlen_attention
from tests.backends import cpu_params

each_plain_backend = pytest.mark.parametrize("backend", ["xla", *cpu_params()])


@each_plain_backend
def test_a_real_nan_is_reported(backend):
    x = jnp.ones((4, 1, 8))
    bad = x.at[0].set(jnp.nan)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        varlen_attention(bad, x, x, [0, 4], implementation=backend)


CALLS = {
    "packed": lambda x, **o: varlen_attention(x, x, x, [0, 4], sinks=100 * x[0, :, 0], **o),
    "padded": lambda x, **o: dot_product_attention(*[x[None]] * 3, query_seq_lengths=[4], **o),
    "flax": lambda x, **o: flax_attention(*[x[None]] * 3, lengths=[4], **o),
    "cann": lambda x, **o: (
        aclnn.flash_attention_varlen_score_v2(
            x, x, x, actual_seq_qlen=[4], actual_seq_kvlen=[4], head_num=2, **o
        ).attention_out
    ),
}


@each_plain_backend
@pytest.mark.parametrize(
    ("call", "op_by_op"), [*((name, False) for name in CALLS), ("packed", True)]
)
def test_padding_raises_no_false_alarm(backend, call, op_by_op):
    x, attend = jnp.ones((6, 2, 8)), functools.partial(CALLS[call], implementation=backend)
    # Op by op, JAX sees the -inf that hides a key.
    with jax.debug_nans(), jax.debug_infs(not op_by_op), jax.disable_jit(op_by_op):
        results = attend(x), jax.grad(lambda x: attend(x).sum())(x)
    assert all(jnp.isfinite(x).all() for x in results)
