"""Calls that between them use every field of every description. Each only traces."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape

import jaxaclnn
from jaxaclnn import aclnn
from jaxaclnn.dispatch import chips
from tests.support import on_ranks

BF16, F16, F32, E4M3 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
T = 1200


def both_passes(function, *floats):
    """`function(*floats)`, for arrays that may be shapes, and the gradients of them all."""

    def run(*floats):
        out, pull_back = jax.vjp(function, *floats)
        return pull_back(out)

    return lambda: jax.eval_shape(run, *floats)


def qkv(dtype=BF16, heads=(2, 1), widths=(64, 64), rows=(T,)):
    sizes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    return [Shape((*rows, *size), dtype) for size in sizes]


def native(arrays=None, learned=None, **options):
    def attend(q, k, v, learned):
        offsets = [0, 500, T]
        return jaxaclnn.varlen_attention(q, k, v, offsets, offsets, **learned, **options)

    options.setdefault("align", "bottom_right")
    return both_passes(attend, *(arrays or qkv()), learned or {})


def traced_window():
    return jax.eval_shape(lambda size: native(local_window_size=size)(), 5)


def padded(function=jaxaclnn.dot_product_attention, **options):
    return both_passes(functools.partial(function, **options), *qkv(rows=(2, 600)))


def vendor(mode=0, keys=(500, T), shift=None, **options):
    def attend(q, k, v, shift):
        return aclnn.flash_attention_varlen_score_v2(q, k, v, real_shift=shift, **options)[3]

    options |= {"actual_seq_qlen": [500, T], "actual_seq_kvlen": keys, "sparse_mode": mode}
    options.setdefault("atten_mask", aclnn.triangle_mask() if mode else None)
    return both_passes(attend, *qkv(F16), shift)


def ring():
    def shard(x):
        options = {"axis_name": "ranks", "is_causal": True, "alibi_slopes": [0.1, 0.2]}
        attend = lambda x: jaxaclnn.ring_attention(x, x, x, [0, 2 * T], **options)  # noqa: E731
        return jax.vjp(attend, x)[1](x)

    return jax.eval_shape(on_ranks(shard, 2), Shape((2, T, 2, 64), BF16))


def paged(cache=BF16, page_size=16, heads=(8, 4), **options):
    query, pool = Shape((40, heads[0], 128), BF16), Shape((9, page_size, heads[1], 128), cache)

    def step(query, pool, *paging):
        pool = jaxaclnn.write_pages(pool, query[:, : heads[1]], *paging)
        return jaxaclnn.paged_attention(query, pool, pool, *paging, **options)

    paging = Shape((3, 3), "i4"), Shape((4,), "i4"), Shape((3,), "i4")
    return lambda: jax.eval_shape(step, query, pool, *paging)


def weights(k, n, bits=4, group=None, offset=False):
    scale = Shape((4, k // (group or k), n), F32)
    factors = scale, scale if offset else None
    if bits == 8:
        return jaxaclnn.Int8Weights(Shape((4, k, n), "i1"), *factors)
    return jaxaclnn.Int4Weights(Shape((4, k, -(-n // 8)), "i4"), *factors)


def in_stack(matrices):
    stack = jax.tree.map(lambda x: Shape((5, *x.shape), x.dtype), matrices)
    return jaxaclnn.OneLayer(stack, Shape((), "i4"))


def quantized(m, matrices):
    def finalize(x, matrices, sizes, index, factors):
        options = {"num_rows": 9, "x_scale": factors, "routing_weights": factors}
        return jaxaclnn.grouped_matmul_finalize_routing(x, matrices, sizes, index, **options)

    routing = Shape((4,), "i4"), Shape((m,), "i4"), Shape((m,), F32)
    return lambda: jax.eval_shape(finalize, Shape((m, matrices.shape[1]), "i1"), matrices, *routing)


def decoded(m, quantize, k, n, dtype=BF16):
    def call(matrices):
        multiply = lambda x: jaxaclnn.grouped_matmul(x, matrices, [1, 2, 3, m - 6])  # noqa: E731
        return both_passes(multiply, Shape((m, k), dtype))()

    return lambda: jax.eval_shape(call, jax.eval_shape(quantize, Shape((4, k, n), F32)))


def float_layer(dtype, tokens):
    ids = np.zeros((tokens, 2), "i4")
    shapes = (tokens, 200), ids.shape, (4, 200, 144), (4, 72, 200)
    layer = lambda x, *rest: jaxaclnn.expert_layer(x, ids, *rest)  # noqa: E731
    return both_passes(layer, *(Shape(shape, dtype) for shape in shapes))


def quantized_layer(dtype, up, down):
    tokens = Shape((4, down.shape[2]), dtype), Shape((4, 2), "i4"), Shape((4, 2), F32)
    return lambda: jax.eval_shape(jaxaclnn.expert_layer, *tokens, up, down)


def mx(k, m, n, dtype=E4M3):
    lhs, rhs = (
        jaxaclnn.MXArray(Shape((k, width), dtype), Shape((-(-k // 32), width), "u1"))
        for width in (m, n)
    )
    return lambda: jax.eval_shape(jaxaclnn.mx_matmul_add, Shape((m, n), F32), lhs, rhs)


SLOPES, KEY = {"alibi_slopes": Shape((2, 2), F32)}, np.zeros(2, "u4")
DROPPED = {"drop_mask": np.ones(2 * T * T // 8, "u1"), "keep_prob": 0.8}
PALLAS, ALL = "tpu gpu ampere", "cpu ascend tpu gpu ampere"
# What each call is tried on. All others refuse it, or have nothing of their own to show.
CALLS = {
    "causal": (ALL, lambda: native(is_causal=True)),
    "float32": ("cpu ascend tpu", lambda: native(qkv(F32), SLOPES, scale=1.0)),
    "float16": ("cpu ascend gpu", lambda: native(qkv(F16, (9, 3), (40, 24)), scale=0.0)),
    "wide heads": ("cpu tpu gpu ampere", lambda: native(qkv(heads=(1, 1), widths=(192, 256)))),
    "window": ("cpu ascend", lambda: native(local_window_size=(4096, 3), align="top_left")),
    "traced window": ("cpu ascend", lambda: traced_window),
    "prefix": ("cpu ascend", lambda: native(is_causal=True, prefix_lengths=[3, 4])),
    "key ranges": ("cpu", lambda: native(key_ranges=([0] * T, [5] * T))),
    "slopes and sinks": (ALL, lambda: native(None, SLOPES | {"sinks": Shape((2,), F32)})),
    "cap and dropout": (
        f"cpu {PALLAS}",
        lambda: native(logit_softcap=30.0, dropout_rate=0.1, dropout_key=KEY),
    ),
    "mask": ("cpu ascend", lambda: native(mask=np.ones((2, 1, 700, 700), bool))),
    "bias": ("cpu", lambda: native(None, {"bias": Shape((1, 2, 1, 700), F32)})),
    "segments": ("cpu ascend tpu", lambda: padded(segment_ids=np.zeros((2, 600), "i4"))),
    "lengths": ("cpu ascend", lambda: padded(key_value_seq_lengths=[5, 6], is_causal=True)),
    "lengths and sinks": (
        "cpu ascend tpu",
        lambda: padded(jaxaclnn.flax_attention, lengths=[5, 6], sinks=[1.0, 2.0]),
    ),
    "ring": ("cpu tpu", lambda: ring),
    "packed mask": ("cpu ascend", lambda: vendor(1, atten_mask=np.ones((T, T), "u1"))),
    "drop mask": ("cpu ascend", lambda: vendor(4, pre_tokens=9, next_tokens=0, **DROPPED)),
    "mode 4": ("cpu ascend", lambda: vendor(4, (590, T), pre_tokens=99, next_tokens=90)),
    "mode 7": ("cpu ascend", lambda: vendor(7, pre_tokens=T, next_tokens=0)),
    "mode 8": ("cpu ascend", lambda: vendor(8, shift=Shape((2,), F32), pse_type=3)),
    "table": ("cpu ascend", lambda: vendor(2, shift=Shape((1, 2, 1024, 700), F16))),
    "bias for each key": ("cpu", lambda: vendor(shift=Shape((2 * T,), F16))),
    "ragged bias": ("cpu", lambda: vendor(shift=Shape((2 * (500**2 + 700**2),), F16))),
    "paged": (f"cpu {PALLAS}", paged),
    "paged FP8": (
        f"cpu {PALLAS}",
        lambda: paged(E4M3, key_scale=2.0, sinks=[1.0] * 8, local_window_size=(4096, 0)),
    ),
    "plain cache": ("cpu gpu", lambda: paged(page_size=4096, alibi_slopes=[0.1] * 8)),
    "pages of one": ("cpu", lambda: paged(F32, 1, (71, 1), is_causal=False)),
    "int4": (f"cpu {PALLAS}", lambda: quantized(16, weights(1024, 1536, group=128))),
    "int4 for many rows": (f"cpu {PALLAS}", lambda: quantized(200, weights(300, 77))),
    "int8": (f"cpu {PALLAS}", lambda: quantized(16, weights(640, 200, 8, 32, offset=True))),
    "FP4 with int8 rows": (
        f"cpu {PALLAS}",
        lambda: quantized(16, jax.eval_shape(jaxaclnn.quantize_nvfp4, Shape((4, 528, 200), F32))),
    ),
    "MXFP4": (f"cpu {PALLAS}", lambda: decoded(16, jaxaclnn.quantize_mxfp4, 2880, 2880)),
    "FP8": (f"cpu {PALLAS}", lambda: decoded(200, jaxaclnn.quantize_fp8, 1100, 200)),
    "NVFP4 with float32 rows": ("cpu", lambda: decoded(16, jaxaclnn.quantize_nvfp4, 528, 77, F32)),
    "stack": (ALL, lambda: quantized(16, in_stack(weights(2048, 7168)))),
    "CANN's size": ("ascend", lambda: quantized(16, weights(2048, 7168))),
    "bfloat16 layer": (f"cpu {PALLAS}", lambda: float_layer(BF16, 8)),
    "float16 layer": ("cpu gpu ampere", lambda: float_layer(F16, 100)),
    "chain": ("gpu ampere", lambda: quantized_layer(BF16, weights(512, 1024), weights(512, 512))),
    "chain of stacks": (
        "gpu",
        lambda: quantized_layer(BF16, in_stack(weights(512, 1024)), in_stack(weights(512, 512))),
    ),
    "chain with a gate": (
        "ampere",
        lambda: quantized_layer(F32, (weights(512, 640, 8, 128),) * 2, weights(640, 512, 8, 128)),
    ),
    # Narrow and long, where Hopper's own kernel is its default.
    "MX": (f"ascend {PALLAS}", lambda: mx(1000, 200, 4140)),
    "MX in whole tiles": (f"ascend {PALLAS}", lambda: mx(1024, 256, 4096, jnp.float8_e5m2)),
}
CHIPS = {"tpu": chips.V5E, "gpu": chips.H100, "ampere": chips.A100}


def cases_on(*kinds):
    return [(name, x) for name, (where, _) in CALLS.items() for x in where.split() if x in kinds]
