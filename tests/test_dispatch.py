"""`implementation=`, `explain` and the error type."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxaclnn
from jaxaclnn import AclnnError, Choice, explain

X = np.ones((4, 4), "f4")
MX = jaxaclnn.MXArray(X.astype(jnp.float8_e4m3fn), np.full((1, 4), 127, "u1"))
CALLS = {
    "varlen_attention": ((X[:, None], X[:, None], X[:, None], [0, 4]), {}),
    "grouped_matmul": ((X, X[None], [4]), {}),
    "grouped_matmul_finalize_routing": ((X, X[None], [4], [0, 1, 2, 3]), {"num_rows": 4}),
    "mx_matmul_add": ((X, MX, MX), {}),
}


@pytest.mark.parametrize("operator", CALLS)
def test_a_named_back_end_runs_or_says_why_not(operator):
    function, (args, options) = getattr(jaxaclnn, operator), CALLS[operator]
    assert [choice.backend for choice in explain(function, *args, **options)] == ["cpu"]
    requested = explain(function, *args, **options, implementation="reference")
    assert requested == [Choice(operator, "reference", "requested")]
    for name in ("pallas_tpu", "pallas_gpu", "pallas_ampere"):
        with pytest.raises(NotImplementedError, match=f"{operator} .* '{name}'"):
            function(*args, **options, implementation=name)
    with pytest.raises(NotImplementedError, match=r"'ascend': .*(PJRT plugin|int4 weights only)"):
        function(*args, **options, implementation="ascend")


def test_explain_sees_inside_a_function_that_is_already_compiled():
    @jax.jit
    def model(x):
        for _ in range(2):
            x = jaxaclnn.varlen_attention(x, x, x, [0, 4], implementation="reference")
        return jaxaclnn.grouped_matmul(x[:, 0], X[None], [4])

    model(X[:, None])
    for _ in range(2):
        choices = explain(model, jax.ShapeDtypeStruct((4, 1, 4), "f4"))
        assert [(c.operator, c.backend) for c in choices] == [
            ("varlen_attention", "reference"),
            ("grouped_matmul", "cpu"),
        ]


def test_explaining_again_traces_nothing_again():
    """So memory stays flat. Removing dead code under `checkpoint` must spare the choices."""
    traces = []

    @jax.jit
    @jax.grad
    @jax.checkpoint
    def model(x):
        traces.append(None)
        return (jaxaclnn.varlen_attention(x, x, x, [0, 4], implementation="xla") ** 2).sum()

    for _ in range(3):
        assert explain(model, X[:, None]) == [Choice("varlen_attention", "xla", "requested")]
    assert len(traces) == 1


@pytest.mark.parametrize("operator", CALLS)
def test_calls_outside_jit_compile_once(operator, caplog):
    function, (args, options) = getattr(jaxaclnn, operator), CALLS[operator]
    jax.clear_caches()
    compiles = []
    for _ in range(2):
        caplog.clear()
        with jax.log_compiles():
            function(*args, **options)
        compiles.append("Compiling" in caplog.text)
    assert compiles == [True, False]


def test_checks_leave_no_effect_in_the_callers_program():
    x = X[:, None]
    assert not jax.make_jaxpr(jaxaclnn.varlen_attention)(x, x, x, np.array([0, 4])).effects


def test_the_error_is_a_value_error_that_survives_pickling():
    error = pickle.loads(pickle.dumps(AclnnError("x: absent", 161001)))
    assert isinstance(error, ValueError)
    assert (error.code, str(error)) == (161001, "x: absent [161001]")
