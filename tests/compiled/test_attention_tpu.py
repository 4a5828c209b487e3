"""Attention for a TPU, with no implementation named unless for its tiles."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.experimental import checkify

from benchmarks import compilers
from jaxaclnn import TpuAttentionTiles, aclnn, varlen_attention
from tests.compiled import programs

BOTH = {"attention_forward", "attention_backward"}
SHAPES = {
    "32_of_8": (20_011, (32, 8), (128, 128), 40),
    "192_128": (20_011, (16, 16), (192, 128), 4),
    "a_million": (2**20, (2, 1), (128, 128), 2048),
}


def shapes(tokens, heads, widths, sequences, dtype=jnp.bfloat16):
    sizes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    return *(Shape((tokens, *size), dtype) for size in sizes), Shape((sequences + 1,), "i4")


def both_passes(q, k, v, cu, learned=None, **options):
    def attend(q, k, v, learned):
        call = {"is_causal": True, "return_lse": True, **options, **learned}
        return varlen_attention(q, k, v, cu, **call)

    result, pull_back = jax.vjp(attend, q, k, v, learned or {})
    return result, pull_back(result)


def assert_has_kernels(chip, function, *arrays):
    program = programs.build_for(chip, function, *arrays)
    assert programs.kernels_in(program) == BOTH
    return program


@pytest.mark.parametrize("chip", compilers.TPUS)
@pytest.mark.parametrize("shape", SHAPES)
def test_production_shapes(chip, shape):
    q, k, v, _ = call = shapes(*SHAPES[shape])
    program = assert_has_kernels(chip, both_passes, *call)
    if programs.compiles_for(chip):
        arrays = sum(2 * x.size for x in (q, k, v, q))  # the last is the cotangent
        assert program.memory_analysis().temp_size_in_bytes <= 4 * arrays


@pytest.mark.parametrize(
    ("chip", "dtype", "widths"),
    [
        ("v5e", jnp.bfloat16, (64, 64)),
        ("v5p", jnp.float32, (59, 80)),
        ("v6e", jnp.bfloat16, (1, 256)),
        ("7x", jnp.float32, (256, 256)),
    ],
)
def test_every_feature_at_any_head_size(chip, dtype, widths):
    def step(q, k, v, cu, learned):
        options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "logit_softcap": 30.0}
        return both_passes(q, k, v, cu, learned, local_window_size=100, **options)

    learned = {"alibi_slopes": Shape((3, 4), "f4"), "sinks": Shape((4,), "f4")}
    assert_has_kernels(chip, step, *shapes(250, (4, 2), widths, 3, dtype), learned)


def test_the_vendors_functions():
    def step(q, k, v, ends, slopes):
        options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "q_start_idx": [5]}
        options |= {"atten_mask": aclnn.triangle_mask(), "sparse_mode": 8, "next_tokens": 0}
        options |= {"real_shift": slopes, "pse_type": 3}
        result = aclnn.flash_attention_varlen_score_v2(q, k, v, **options)
        options |= {"softmax_max": result[0], "softmax_sum": result[1], "attention_in": result[3]}
        return aclnn.flash_attention_unpadding_score_grad_v2(q, k, v, q, **options)

    assert_has_kernels("v5e", step, *shapes(256, (2, 2), (128, 128), 3), Shape((2,), "f4"))


SMALL = shapes(128, (2, 1), (128, 128), 3)


def test_checkify_and_x64():
    with jax.enable_x64(True):
        assert_has_kernels("v6e", checkify.checkify(both_passes), *SMALL)


@pytest.mark.parametrize("platforms", [("tpu", "cpu"), ("cpu", "tpu"), ("tpu", "cuda", "cpu")])
def test_an_export_for_several_platforms_runs_on_each(platforms):
    with programs.tracing_for("v5e"):
        stored = jax.export.export(jax.jit(both_passes), platforms=platforms)(*SMALL).serialize()
    exported = jax.export.deserialize(stored)
    assert_has_kernels("v5e", exported.call, *SMALL)
    ones = [jnp.ones(x.shape, x.dtype) for x in SMALL[:3]]
    (out, _), _ = exported.call(*ones, jnp.array([0, 5, 5, 100]))
    assert (out[:100] == 1).all() and not out[100:].any()


@programs.needs_libtpu
def test_large_tiles_fit_the_smallest_vmem():
    tiles = TpuAttentionTiles((1024, 1024), (1024, 1024), backward_heads=1)
    step = functools.partial(both_passes, implementation=tiles)
    assert_has_kernels("7x", step, *shapes(2048, (4, 1), (256, 256), 1))


def test_what_the_kernels_refuse_is_built_without_them():
    def step(q, k, v, cu, bias):
        return both_passes(q, k, v, cu, {"bias": bias})

    program = programs.build_for("v5e", step, *SMALL, Shape((1, 2, 128, 128), "f4"))
    assert not programs.kernels_in(program)
