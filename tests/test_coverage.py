"""Holds the manual's table of back ends against features true."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxaclnn
from jaxaclnn import aclnn
from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips, plans
from tests.support import on_ranks

pytestmark = pytest.mark.extended
PAGE = (Path(__file__).parents[1] / "docs/backends.md").read_text()
HEADER, _, *ROWS = (
    [cell.strip(" `") for cell in line.strip("|").split("|")]
    for line in PAGE.split("## What each back end takes")[1].split("##")[0].splitlines()
    if line.startswith("|")
)
CPU = chips.Chip("cpu")
CHIPS = {
    "cpu": CPU,
    "pallas_tpu": chips.V5E,
    "pallas_gpu": chips.H100,
    "pallas_ampere": chips.A100,
    "ascend": CPU,
}


def native(dtype=jnp.bfloat16, key_heads=2, widths=(64, 64), **options):
    sizes = (2, widths[0]), (key_heads, widths[0]), (key_heads, widths[1])
    arrays = (np.ones((8, *size), dtype) for size in sizes)
    return functools.partial(jaxaclnn.varlen_attention, *arrays, [0, 8], **options)


def traced_window(implementation):
    jax.jit(lambda size: native(local_window_size=size)(implementation=implementation))(2)


def padded(**options):
    x = np.ones((1, 8, 2, 64), jnp.bfloat16)
    return functools.partial(jaxaclnn.dot_product_attention, x, x, x, **options)


def vendor(**options):
    x, ends = np.ones((8, 2, 64), jnp.bfloat16), {"actual_seq_qlen": [8], "actual_seq_kvlen": [8]}
    return functools.partial(aclnn.flash_attention_varlen_score_v2, x, x, x, **ends, **options)


def sparse_mode(mode):
    mask = np.zeros((3072 if mode == 6 else 2048, 2048), bool)
    prefix = [3] if mode == 6 else None
    return vendor(sparse_mode=mode, atten_mask=mask, prefix=prefix, pre_tokens=8, next_tokens=0)


def ring(implementation):
    def shard(x):
        call = {"axis_name": "ranks", "implementation": implementation}
        return jaxaclnn.ring_attention(x, x, x, [0, 8], **call)

    return on_ranks(shard, 1)(np.ones((1, 8, 2, 64), jnp.bfloat16))


def paged(cache=jnp.bfloat16, page_size=16, size=128, **options):
    query, pool = np.ones((1, 4, size), jnp.bfloat16), np.ones((1, page_size, 4, size), cache)
    return functools.partial(
        jaxaclnn.paged_attention, query, pool, pool, [[0]], [0, 1], [1], **options
    )


def grouped(kind="int4", group=None, offset=False, k=2048, n=7168):
    scale = np.ones((1, k // (group or k), n), "f4")
    factors = scale, scale if offset else None
    weights = {
        "int4": lambda: jaxaclnn.Int4Weights(np.zeros((1, k, -(-n // 8)), "i4"), *factors),
        "int8": lambda: jaxaclnn.Int8Weights(np.zeros((1, k, n), "i1"), *factors),
    }.get(kind, lambda: np.zeros((1, k, n), jnp.dtype(kind)))()
    x = np.ones((4, k), jnp.dtype(kind) if "float" in kind else "i1")
    finalize = jaxaclnn.grouped_matmul_finalize_routing
    return functools.partial(finalize, x, weights, [4], [0, 1, 2, 3], num_rows=4)


def decoded(quantize, rows=jnp.bfloat16):
    shapes = jax.eval_shape(quantize, np.zeros((1, 256, 128), "f4"))
    weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return functools.partial(jaxaclnn.grouped_matmul, np.ones((4, 256), rows), weights, [4])


def mx(dtype=jnp.float8_e4m3fn, k=64, n=128):
    sizes = n, n + 4096  # narrow and long, where Hopper's own kernel is its default
    operands = [
        jaxaclnn.MXArray(np.ones((k, x), dtype), np.ones((-(-k // 32), x), "u1")) for x in sizes
    ]
    return functools.partial(jaxaclnn.mx_matmul_add, np.ones(sizes, "f4"), *operands)


FP4 = jaxaclnn.quantize_mxfp4, jaxaclnn.quantize_nvfp4
QUANTIZERS = *FP4, jaxaclnn.quantize_fp8, jaxaclnn.quantize_int4, jaxaclnn.quantize_int8_weights
SLOPES, TABLE = np.ones(2, "f4"), np.ones((1, 1, 8, 8), "f4")
CALLS = {
    "bfloat16": lambda: [native()],
    "float16": lambda: [native(jnp.float16)],
    "float32": lambda: [native(jnp.float32)],
    "causal": lambda: [native(is_causal=True)],
    "window": lambda: [native(local_window_size=(2, 1))],
    "traced window": lambda: [traced_window],
    "key ranges": lambda: [native(key_ranges=([0] * 8, [5] * 8))],
    "segment ids and lengths": lambda: [
        padded(segment_ids=[[0] * 8]),
        padded(key_value_seq_lengths=[5]),
    ],
    "prefix": lambda: [native(is_causal=True, prefix_lengths=[3])],
    "sparse modes 2, 3, 4, 6, 7 and 8": lambda: map(sparse_mode, (2, 3, 4, 6, 7, 8)),
    "grouped-query heads": lambda: [native(key_heads=1)],
    "head sizes up to 256": lambda: [native(widths=x) for x in ((59, 59), (192, 128), (256, 256))],
    "head sizes up to 768": lambda: [native(widths=(768, 768))],
    "values wider than keys": lambda: [native(widths=(64, 128))],
    "ALiBi, both forms": lambda: [
        native(alibi_slopes=SLOPES),
        vendor(real_shift=SLOPES, pse_type=3),
    ],
    "soft cap": lambda: [native(logit_softcap=5.0)],
    "sinks": lambda: [native(sinks=SLOPES)],
    "keyed dropout": lambda: [native(dropout_rate=0.1, dropout_key=jax.random.key(0))],
    "dense mask": lambda: [native(mask=TABLE > 0)],
    "dense bias": lambda: [native(bias=TABLE)],
    "CANN's drop mask": lambda: [vendor(drop_mask=np.ones(16, "u1"), keep_prob=0.5)],
    "ring_attention": lambda: [ring],
    "every option": lambda: [
        paged(local_window_size=3, logit_softcap=5.0, key_scale=2.0, value_scale=2.0),
        paged(alibi_slopes=np.ones(4), sinks=np.ones(4)),
    ],
    "E4M3 or E5M2 pages": lambda: map(paged, (jnp.float8_e4m3fn, jnp.float8_e5m2)),
    "pages wider than the query's type": lambda: [paged(jnp.float32)],
    "any page size": lambda: [paged(page_size=3)],
    "heads of 32 to 256, in steps of 32": lambda: [paged(size=x) for x in (32, 96, 256)],
    "any head size": lambda: [paged(size=x) for x in (59, 576)],
    "int4 weights, int8 rows": lambda: [grouped()],
    "int8 weights, int8 rows": lambda: [grouped("int8")],
    "FP4 weights, int8 rows": lambda: [decoded(x, np.int8) for x in FP4],
    "any quantized weights, bfloat16 rows": lambda: map(decoded, QUANTIZERS),
    "any quantized weights, float16 or float32 rows": lambda: [
        decoded(x, rows) for x in QUANTIZERS for rows in ("f2", "f4")
    ],
    "bfloat16 weights": lambda: [grouped("bfloat16")],
    "float16 weights": lambda: [grouped("float16")],
    "float32 weights": lambda: [grouped("float32")],
    "scale groups of 32, 64 or 128": lambda: [grouped(group=size) for size in (32, 64, 128)],
    "integer scale groups of 16, int8 rows": lambda: [grouped(group=16)],
    "offsets": lambda: [grouped(offset=True)],
    "any k and n": lambda: [grouped(k=70, n=19)],
    "E4M3 and E5M2": lambda: [mx(), mx(jnp.float8_e5m2)],
    "any k, m and n": lambda: [mx(k=70, n=3)],
}


class Chosen(Exception):
    """Ends a call at the dispatch, before any kernel is traced."""


def chosen(call, implementation):
    with pytest.raises((Chosen, NotImplementedError)) as caught:
        call(implementation=implementation)
    return caught.value.args[0].backend if caught.type is Chosen else None


def test_the_table_has_these_rows_and_columns():
    assert [row[1] for row in ROWS] == list(CALLS) and HEADER[2:] == list(CHIPS)


@pytest.mark.parametrize("backend", CHIPS)
def test_a_back_end_takes_what_the_table_says(backend, monkeypatch):
    def stop(choice):
        raise Chosen(choice)

    monkeypatch.setattr(plans, "record", stop)
    monkeypatch.setattr(chips, "traced_for", lambda *_: CHIPS[backend])
    monkeypatch.setattr(compat, "mosaic_capability", lambda: CHIPS[backend].gpu.capability)
    jax.clear_caches()
    too_old = backend.startswith("pallas") and not compat.HAS_KERNELS
    for row in ROWS:
        cell = row[HEADER.index(backend)]
        takes = {"yes": True, "on the chip": True, "no": False}[cell] and not too_old
        for call in CALLS[row[1]]():
            assert chosen(call, backend) == (backend if takes else None), row
            if backend != "ascend":
                assert chosen(call, None) == (backend if takes and cell == "yes" else "xla"), row
