"""What it takes to add a back end, and how one refuses a call or its tiles."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from jaxaclnn import AclnnError, Choice, Int4Weights, MXArray, explain
from jaxaclnn.attention import backends as attention_backends
from jaxaclnn.core import compat
from jaxaclnn.dispatch import Backend, Hardware
from jaxaclnn.moe import backends as moe_backends
from jaxaclnn.mx import backends as mx_backends
from tests.dispatch import trials
from tests.support import assert_close, refused

X = np.arange(16, dtype="f4").reshape(4, 4) / 8
MX = MXArray(X.astype(jnp.float8_e4m3fn), np.full((1, 4), 127, "u1"))
CALLS = {
    "varlen_attention": (attention_backends, (X[:, None], X[:, None], X[:, None], [0, 4])),
    "grouped_matmul": (moe_backends, (X, X[None], [4])),
    "mx_matmul_add": (mx_backends, (X, MX, MX)),
}
ANY_CHIP = Hardware(("cpu", "cuda", "tpu"), serves=lambda chip: True, compiles_each_shape=False)


@dataclasses.dataclass(frozen=True)
class ToyTiles:
    factor: int = 1


def call(operator, **options):
    return getattr(jaxaclnn, operator)(*CALLS[operator][1], **options)


def chosen(operator, **options):
    (choice,) = explain(lambda: call(operator, **options))
    return choice


@pytest.fixture
def add_toy(monkeypatch, no_verdicts):
    """Puts a back end first in an operator's list. It multiplies the reference's results."""

    def add(operator, without=None):
        registry = CALLS[operator][0]
        plain = registry.FORWARD.named("reference")

        def forward(*description, tiles):
            results = plain.load()(*description, tiles=None)
            return jax.tree.map(lambda x: tiles.factor * x, results)

        toy = Backend(
            "toy",
            lambda: forward,
            honours=plain.honours - {without},
            hardware=ANY_CHIP,
            tiles=ToyTiles,
            default_tiles=lambda *_: ToyTiles(),
        )
        trials.put_first(monkeypatch, registry, "FORWARD", toy)

    return add


@pytest.mark.parametrize("operator", CALLS)
def test_a_back_end_needs_only_a_place_in_its_operators_list(operator, add_toy):
    for unknown in ("toy", ToyTiles()):
        with refused("implementation"):
            call(operator, implementation=unknown)
    add_toy(operator)
    want = np.asarray(call(operator, implementation="reference"))
    assert_close(call(operator), want)
    assert_close(call(operator, implementation="toy"), want)
    assert_close(call(operator, implementation=ToyTiles(3)), 3 * want)
    assert chosen(operator).backend == "toy" and "passed its trial" in chosen(operator).reason
    assert chosen(operator, implementation="toy") == Choice(operator, "toy", "requested")
    with pytest.raises(AclnnError, match=r"'toy'.*ToyTiles"):
        call(operator, implementation="unknown")


@pytest.mark.parametrize(
    ("operator", "field", "options", "words"),
    [
        ("varlen_attention", "softcap", {"logit_softcap": 2.0}, "softcap"),
        ("varlen_attention", "band", {"is_causal": True}, "band"),
        ("varlen_attention", "sinks", {"sinks": np.ones(1, "f4")}, "sinks"),
        ("varlen_attention", "mask", {"mask": np.tri(4, dtype=bool)[None, None]}, "dense mask"),
        ("grouped_matmul", "x_scale", {"x_scale": X[1]}, "x_scale"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused(operator, field, options, words, add_toy):
    add_toy(operator, without=field)
    assert chosen(operator).backend == "toy"
    reason = f"it takes no {words}"
    with pytest.raises(NotImplementedError, match=f"^{operator} cannot run on 'toy': {reason}"):
        call(operator, **options, implementation="toy")
    choice = chosen(operator, **options)
    assert choice.backend != "toy"
    assert choice.backend != "xla" or f"not toy: {reason}" in choice.reason  # or a kernel took it
    assert_close(call(operator, **options), call(operator, **options, implementation="reference"))


def trace_attention(tiles):
    def total(x):
        return jaxaclnn.varlen_attention(x, x, x, [0, 300], implementation=tiles).sum()

    jax.eval_shape(jax.grad(total), Shape((300, 2, 256), jnp.bfloat16))


def trace_grouped_matmul(tiles):
    weights = Int4Weights(Shape((2, 256, 1), "i4"), Shape((2, 1, 8), "f4"))
    matmul = functools.partial(jaxaclnn.grouped_matmul, group_sizes=[1, 3], implementation=tiles)
    jax.eval_shape(matmul, Shape((4, 256), "i1"), weights)


def trace_mx_matmul(tiles):
    x = MXArray(Shape((4096, 4096), jnp.float8_e4m3fn), Shape((128, 4096), "u1"))
    matmul = functools.partial(jaxaclnn.mx_matmul_add, implementation=tiles)
    jax.eval_shape(matmul, Shape((4096, 4096), "f4"), x, x)


TOO_LARGE = {
    "GpuAttentionTiles": (trace_attention, {}, "shared memory"),
    "AmpereAttentionTiles": (trace_attention, {"query_gradient": (128, 128)}, "shared memory"),
    "AmpereGroupedMatmulTiles": (trace_grouped_matmul, {"rows": 128}, "registers"),
    "TpuGroupedMatmulTiles": (trace_grouped_matmul, {"block_rows": 2**17}, "VMEM"),
    "GpuGroupedMatmulTiles": (trace_grouped_matmul, {"stages": 16}, "shared memory"),
    "TpuMXTiles": (trace_mx_matmul, {"m": 4096, "n": 4096, "k": 4096}, "VMEM"),
    "GpuMXTiles": (trace_mx_matmul, {"m": 256, "n": 128, "stages": 6}, "that fit"),
}


@pytest.mark.skipif(not compat.HAS_INTERPRETERS, reason="an older jax is refused first")
@pytest.mark.parametrize("family", TOO_LARGE)
def test_tiles_that_do_not_fit_are_a_bad_argument(family):
    trace, sizes, reason = TOO_LARGE[family]
    with pytest.raises(AclnnError, match=reason) as caught:
        trace(getattr(jaxaclnn, family)(**sizes, interpret=True))
    assert type(caught.value) is AclnnError and caught.value.code == 161002
