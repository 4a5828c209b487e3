"""Attention through the GPU's compiler, with no implementation named unless for its tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax import ShapeDtypeStruct as Shape
from jax.experimental import checkify

from benchmarks import attention_gpu, compilers
from benchmarks.static import ptx
from jaxaclnn import GpuAttentionTiles, aclnn, varlen_attention
from jaxaclnn.attention import backends
from jaxaclnn.attention.description import describe
from jaxaclnn.attention.ring.pieces import Piece, between
from tests.compat import pretend_cudnn_on_hopper
from tests.compiled import programs

KERNELS = {f"attention_{name}" for name in ("forward", "backward_query", "backward_key_value")}
FEATURES = {
    "alibi": lambda learned: {"alibi_slopes": learned},
    "sinks": lambda learned: {"sinks": learned},
    "cap": lambda _: {"logit_softcap": 30.0},
    "dropout": lambda _: {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)},
}


def shapes(tokens=20001, heads=(32, 8), sizes=(128, 128), dtype=jnp.bfloat16):
    q, k, v = (Shape((tokens, heads[n], sizes[d]), dtype) for n, d in ((0, 0), (1, 0), (1, 1)))
    return q, k, v, Shape(heads[:1], jnp.float32), Shape((9,), jnp.int32)


def both_passes(*features, **options):
    def step(q, k, v, learned, offsets):
        def attend(q, k, v, learned):
            extra = {name: x for f in features for name, x in FEATURES[f](learned).items()}
            return varlen_attention(q, k, v, offsets, is_causal=True, **options, **extra)

        out, pull_back = jax.vjp(attend, q, k, v, learned)
        return out, pull_back(out)

    return step


def ring_pieces(q, k, v, _, offsets):
    """Both passes between two pieces of a ring, whose results stay in float32."""
    problem, operands = describe(q, k, v, offsets, None, is_causal=True)
    whole = Piece(jnp.int32(0), jnp.int32(len(q)))
    problem = between(problem, whole, whole)
    plan = backends.plan_forward(backends.request("ring_attention", None), problem, operands)
    result = plan.run(problem, operands)
    rows = result._replace(out=result.out.astype(q.dtype)), q, result.row_sum
    return result, backends.Planned(plan).backward(problem, operands, *rows, ())


def compiled_kernels(function, *arrays):
    kernels = {x.name.removeprefix("jaxaclnn_"): x for x in ptx.kernels(function, *arrays)}
    # With fewer, the warpgroups that compute would wait for ever for the 240 that they ask for.
    assert {kernel.registers for kernel in kernels.values()} == {168}
    assert all(kernel.shared_bytes <= compilers.GPUS["h100"][3] for kernel in kernels.values())
    return kernels


def assert_clean(function, *arrays):
    kernels = compiled_kernels(function, *arrays)
    found = {name: (kernel.spill_bytes, kernel.warnings) for name, kernel in kernels.items()}
    assert found == dict.fromkeys(KERNELS, (0, ()))


@pytest.mark.parametrize(
    "call",
    [
        pytest.param({}, marks=pytest.mark.sampled),
        {"tokens": 2**20, "heads": (4, 1)},
        {"heads": (12, 12), "sizes": (64, 64), "dtype": jnp.float16},
        {"tokens": 3, "heads": (1, 1), "sizes": (80, 59)},
    ],
    ids=str,
)
def test_no_spills_and_no_serialised_wgmma(call):
    assert_clean(both_passes(), *shapes(**call))


@pytest.mark.parametrize("size", [64, 128])
def test_nor_in_the_pieces_of_a_ring(size):
    assert_clean(ring_pieces, *shapes(sizes=(size, size)))


@pytest.mark.parametrize(
    "features",
    [pytest.param(tuple(FEATURES), marks=pytest.mark.sampled), ("alibi",), ("cap",), ("dropout",)],
    ids="-".join,
)
def test_each_feature_fits_the_registers(features):
    assert_clean(both_passes(*features), *shapes())


def test_the_soft_cap_does_without_the_coarse_tanh():
    kernels = compiled_kernels(both_passes("cap"), *shapes())
    assert all("MUFU.RSQ" in x.code and "TANH" not in x.code for x in kernels.values())


def test_a_scores_rounding_survives_ptxas():
    """It would fuse the scaling with the subtraction of the base, for each of a thread's pairs."""
    kernel = compiled_kernels(both_passes("sinks"), *shapes())["attention_backward_query"]
    assert max(loop.opcodes["FADD"] for loop in kernel.loops) == 64


def test_heads_of_192_and_128_spill_a_few_words_and_none_in_a_step():
    kernels = compiled_kernels(both_passes(), *shapes(heads=(16, 16), sizes=(192, 128)))
    assert set(kernels) == KERNELS and all(x.spill_bytes <= 168 for x in kernels.values())
    in_steps = {opcode for x in kernels.values() for loop in x.loops for opcode in loop.opcodes}
    assert in_steps and not any(opcode.startswith(("LDL", "STL")) for opcode in in_steps)
    assert all("spilled" in warning for x in kernels.values() for warning in x.warnings)


def test_heads_of_256_with_every_feature():
    kernels = compiled_kernels(both_passes(*FEATURES), *shapes(heads=(8, 2), sizes=(256, 256)))
    assert {"attention_backward_key", "attention_backward_value"} < set(kernels)


def test_the_smallest_steps_and_the_most_stages():
    tiles = GpuAttentionTiles(32, 32, 32, stages=8)
    assert_clean(both_passes(implementation=tiles), *shapes(sizes=(64, 64)))


def test_the_vendors_operators_with_a_cut_sequence_and_root_alibi():
    def step(q, k, v, slopes, offsets):
        options = {"actual_seq_qlen": offsets, "actual_seq_kvlen": offsets, "sparse_mode": 8}
        options |= {"atten_mask": np.zeros((2048, 2048), bool), "next_tokens": 0}
        options |= {"real_shift": slopes, "pse_type": 3, "q_start_idx": [7]}
        top, total, _, out = aclnn.flash_attention_varlen_score_v2(q, k, v, **options)
        saved = {"softmax_max": top, "softmax_sum": total, "attention_in": out}
        return aclnn.flash_attention_unpadding_score_grad_v2(q, k, v, out, **saved, **options)

    assert_clean(step, *shapes())


def test_export_and_checkify_with_x64():
    """An interpreter cannot show these. JAX wants the kernels' call allowed by name."""
    arrays = shapes(1000)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    with jax.enable_x64(True):
        with programs.tracing_for("h100"):
            step = jax.jit(both_passes())
            exported = jax.export.export(step, platforms=["cuda"], disabled_checks=allowed)(*arrays)
        for function in (exported.call, checkify.checkify(both_passes())):
            assert compilers.kernels_in(compilers.compile_for("h100", function, *arrays)) == KERNELS


def test_heads_split_over_four_gpus_under_vmap_need_no_communication():
    assert_heads_split_without_communication("h100", KERNELS)


def assert_heads_split_without_communication(chip, kernels):
    mesh = programs.mesh_of(chip, heads=4)
    specs = (P(None, None, "heads"),) * 3 + (P(None, "heads"), P())
    arrays = [
        Shape((2, *x.shape), x.dtype, sharding=jax.NamedSharding(mesh, spec))
        for x, spec in zip(shapes(1000), specs, strict=True)
    ]
    split = jax.shard_map(
        jax.vmap(both_passes()), mesh=mesh, in_specs=specs, out_specs=(specs[0], specs[:4])
    )
    compiled = jax.jit(split).lower(*arrays).compile()
    assert compilers.kernels_in(compiled) == kernels
    assert "all-gather" not in compiled.as_text() and "all-reduce" not in compiled.as_text()


@pytest.mark.parametrize("tiles", attention_gpu.H100.peer_tiles, ids=str)
def test_the_benchmarks_settings_of_jaxs_kernel_compile(tiles):
    arrays = *[Shape((16, 1024, 16, 128), jnp.float16)] * 3, Shape((16,), jnp.int32)
    causal, unmasked = (attention_gpu.jax_kernel(tiles, causal=x) for x in (True, False))
    assert len(ptx.kernels(causal, *arrays)) == 1
    assert len(ptx.kernels(attention_gpu.both_passes(unmasked), *arrays)) == 3


@pytest.mark.parametrize("batch", ["1k", "mixed"])
def test_the_benchmarks_calls_of_cudnn_lower(batch, monkeypatch):
    """As far as they go without cuDNN and a GPU, whose versions JAX is told here."""
    pretend_cudnn_on_hopper(monkeypatch)
    setup = attention_gpu.H100
    lengths = setup.batches[batch]
    arrays = jax.eval_shape(lambda: attention_gpu.padded_arrays(setup, lengths, jnp.bfloat16))
    step = attention_gpu.both_passes(attention_gpu.padded(setup.padded, even=batch != "mixed"))
    assert compilers.lower_for("h100", step, *arrays).as_text().count("__cudnn$fmha") == 2
