"""Every build of the CPU kernels, on seeded random sizes. conftest.py says how they are run."""

import functools
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import (
    MXArray,
    aclnn,
    grouped_matmul_finalize_routing,
    mx_matmul_add,
    paged_attention,
    precompile,
    varlen_attention,
    write_pages,
)
from jaxaclnn.ffi import build
from jaxaclnn.ffi.cpu.variants import VARIANTS
from tests.aclnn import test_attention as vendor_attention
from tests.aclnn import test_grouped_matmul as vendor_matmul
from tests.aclnn.attention_oracle import vendor
from tests.attention import oracle as attention
from tests.attention import pages
from tests.attention.harness import expected, run
from tests.moe import oracle as moe
from tests.moe import test_formats as formats
from tests.mx import oracle as mx
from tests.support import assert_close, assert_trees_close, f64

pytestmark = pytest.mark.extended


def lengths_within(rng, total, count):
    """One sequence has at most a token, and what they leave of `total` is padding."""
    cuts = np.sort(rng.integers(0, total, count - 1))
    return rng.permutation([rng.integers(2), *np.diff(cuts, prepend=0)])


def random_attention(seed, dtype):
    """Sizes for one compile, and three calls of those sizes."""
    rng = np.random.default_rng(seed)
    rows, key_heads = rng.integers(150, 420, 2), int(rng.integers(1, 3))
    sizes = {"heads": (key_heads * rng.integers(1, 4), key_heads), "widths": rng.integers(1, 80, 2)}
    for _ in range(3):
        lengths = [lengths_within(rng, total, 4) for total in rows]
        arrays = attention.draw(rng, *lengths, rows=tuple(rows), dtype=dtype, **sizes)
        yield rng, (*arrays, *map(attention.offsets, lengths))


MASKS = [
    {},
    {"is_causal": True, "align": "bottom_right"},
    {"local_window_size": (70, 9), "align": "top_left", "logit_softcap": 3.0},
]


@pytest.mark.parametrize("seed", range(3))
def test_attention(on_driver, seed):
    for _, call in random_attention(seed, "f4"):
        want = attention.native(*call, **MASKS[seed])
        assert_trees_close(run("cpu", *call, **MASKS[seed]), expected(want))


@pytest.mark.parametrize(("seed", "dtype"), [(0, "bfloat16"), (1, "bfloat16"), (2, "float16")])
def test_attention_in_low_precision(on_driver, seed, dtype):
    for _, call in random_attention(10 + seed, jnp.dtype(dtype)):
        want = attention.native(*call, **MASKS[seed])
        assert_trees_close(run("cpu", *call, **MASKS[seed]), expected(want))


@functools.partial(jax.jit, static_argnums=0)
def with_every_option(backend, q, k, v, dy, cu_q, cu_kv, mask, learned):
    def attend(q, k, v, learned):
        options = {"mask": mask, "dropout_rate": 0.2, "dropout_key": jax.random.key(1), **learned}
        return varlen_attention(q, k, v, cu_q, cu_kv, **options, **MASKS[2], implementation=backend)

    out, pull_back = jax.vjp(attend, q, k, v, learned)
    return out, pull_back(dy)


def test_attention_with_every_option(on_driver):
    for rng, (q, k, *rest) in random_attention(20, "f4"):
        heads, table = q.shape[1], (len(q), len(k))
        learned = {"bias": rng.standard_normal((1, heads, *table), "f4")}
        learned |= {"alibi_slopes": rng.random(heads, "f4") / 64, "sinks": rng.random(heads, "f4")}
        q[rng.integers(len(q))] = k[rng.integers(len(k))] = np.nan if rng.random() < 0.5 else 1
        call = q, k, *rest, rng.random((4, 1, *table)) < 0.7, learned
        assert_trees_close(*(with_every_option(x, *call) for x in ("cpu", "reference")))


@pytest.mark.parametrize("form", ["per_key", "full", "roots", "table"])
def test_the_vendors_tables(on_driver, form, rng):
    arrays, options = vendor_attention.draw_form("cpu", form, rng)
    traced = {name: x for name, x in options.items() if not np.isscalar(x)}
    static = {name: x for name, x in options.items() if name not in traced}
    got = vendor_attention.compiled("cpu", **static)(arrays, traced)
    vendor_attention.assert_matches(got, vendor(*arrays, **options))


@pytest.mark.parametrize(
    ("dtype", "cache"),
    [("float32", "float16"), ("bfloat16", "float8_e4m3fn"), ("float32", "float8_e5m2")],
)
def test_paged_attention(on_driver, dtype, cache):
    rng = np.random.default_rng(len(cache))
    size, types = rng.integers(1, 20), {"dtype": jnp.dtype(dtype), "cache": jnp.dtype(cache)}
    sizes = {
        "heads": (6, 2),
        "widths": rng.integers(1, 80, 2),
        "rows": 150,
        "most": 600 // size + 1,
    }
    options = {} if dtype == "bfloat16" else {"logit_softcap": 3.0, "local_window_size": (300, 0)}
    options |= options and {"alibi_slopes": rng.random(6, "f4") / 64, "key_scale": [0.5, 2]}
    attend = jax.jit(functools.partial(paged_attention, implementation="cpu", **options))
    for _ in range(2):
        lengths = rng.permutation([1, 1, 0, 5, 140]), rng.integers(0, 600, 5)
        case = pages.draw(rng, *lengths, size, **sizes, **types)
        assert_close(attend(*case.call), case.wanted(**options).out)


@pytest.mark.parametrize(("dtype", "heads"), [("bfloat16", 14), ("float32", 4)])
def test_decoding_from_pages_in_place(on_driver, dtype, heads, rng):
    """Heads in whole vectors are not copied. Each length has its own size of chunk."""
    sizes = {"heads": (heads, 2), "widths": (128, 64), "rows": 4, "most": 140}
    types = {"dtype": jnp.dtype(dtype), "cache": jnp.dtype("bfloat16")}
    case = pages.draw(rng, [1] * 4, [0, 70, 1100, 2200], 16, **sizes, **types)
    got = jax.jit(functools.partial(paged_attention, implementation="cpu"))(*case.call)
    assert_close(got, case.wanted().out)


def test_writing_pages(on_driver, rng):
    before, rows = rng.standard_normal((3, 4, 2, 5), "f4"), rng.standard_normal((7, 2, 5), "f4")
    got = write_pages(before, rows, [[2, 0]], [0, 6], [7], implementation="cpu")
    before[2, 1:], before[0, :3] = rows[:3], rows[3:6]
    np.testing.assert_array_equal(got, before)


def random_groups(rng):
    """Rows for each height of tile, and for more than a job."""
    yield from (
        rng.permutation(x) for x in ([0, 1, 2, 3, 4], [5, 6, 7, 13, 25], [8, 9, 10, 11, 12])
    )
    yield rng.multinomial(rng.integers(200, 260), [0.9, 0.05, 0.05, 0, 0])


def finalize(x, weights, x_scale, routing_weights, sizes, index):
    options = {"x_scale": x_scale, "routing_weights": routing_weights, "implementation": "cpu"}
    return grouped_matmul_finalize_routing(x, weights, sizes, index, num_rows=40, **options)


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize(("groups", "depth"), [(1, 256), (1, 331), (2, 128), (3, 32), (5, 7)])
def test_quantized_weights(on_driver, kind, groups, depth):
    rng = np.random.default_rng(depth)
    k, n = groups * depth, rng.integers(9, 70) * 8 + rng.integers(8) * (kind == "int8")
    weights, real = moe.draw_weights(rng, kind, (5, k, n), groups, offset=groups % 2)
    for sizes in random_groups(rng):
        x, (index, *factors) = (
            moe.draw_rows(rng, kind, (240, k)),
            moe.draw_routing(rng, sizes, 240, 40),
        )
        got = jax.jit(finalize)(x, weights, *factors, sizes, index)
        assert_close(got, moe.finalize(x, real, sizes, index, 40, *factors))


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_fp4_with_int8_rows(on_driver, kind, rng):
    weights, real = moe.draw_weights(rng, kind, (5, 160, rng.integers(130, 600)))
    for sizes in random_groups(rng):
        x = moe.draw_rows(rng, kind, (240, 160))
        index, *factors = moe.draw_routing(rng, sizes, 240, 40)
        got = jax.jit(finalize)(x, weights, *factors, sizes, index)
        assert_close(got, moe.finalize(x, real, sizes, index, 40, *factors))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", formats.FORMATS)
def test_decoded_weights(on_driver, kind, dtype, rng):
    drawn = formats.FORMATS[kind](rng, 8 * int(rng.integers(9, 24)))
    formats.assert_both_passes("cpu", jnp.dtype(dtype), rng, *drawn)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8"])
def test_every_code(on_driver, kind):
    formats.assert_every_code("cpu", np.float32, kind)


@pytest.mark.parametrize("kind", ["int4", "int8", "mxfp4"])
def test_the_largest_sums(on_driver, kind, rng):
    """On AVX2 they pass through 16 bits."""
    weights, half = moe.draw_weights(rng, kind, (3, 512, 256))[0], 128 if kind == "int8" else 8
    integers = np.broadcast_to(np.tile([-half, half - 1, 0, -1], 64), (3, 512, 256))
    stored = integers.astype("i1") if kind == "int8" else moe.pack(integers)
    weights = type(weights)(stored, np.ones_like(weights.scale))
    x, ones = np.tile(np.int8([[-128], [127]]), (20, 512)), np.ones(40, "f4")
    got = jax.jit(finalize)(x, weights, ones, ones, np.int32([2, 4, 34]), np.arange(40))
    np.testing.assert_array_equal(
        got, f64(x) @ (moe.E2M1[integers] if kind == "mxfp4" else integers)[0]
    )


@jax.jit
def with_bias(arrays):
    options = {**vendor_matmul.PLACEMENT, "output_bs": 35, "implementation": "cpu"}
    return aclnn.grouped_matmul_finalize_routing(**arrays, **options)


def test_the_vendors_bias(on_driver, rng):
    for sizes in random_groups(rng):
        arrays, want = vendor_matmul.draw(rng, sizes, 240, 384, 200, 3, 35)
        assert_close(with_bias(arrays), want)


@jax.jit
def both_passes(x, weights, factors, sizes, index, d_out):
    out, pull_back = jax.vjp(lambda *xs: finalize(*xs, *factors, sizes, index), x, weights)
    return out, pull_back(d_out)


@pytest.mark.parametrize(
    ("dtype", "k"), [("float32", 264), ("bfloat16", 272), ("bfloat16", 131), ("float16", 136)]
)
def test_float_weights(on_driver, dtype, k):
    rng, dtype = np.random.default_rng(k), jnp.dtype(dtype)
    n = rng.integers(70, 300)
    weights, real = moe.draw_weights(rng, dtype, (5, k, n))
    for sizes in random_groups(rng):
        x, (index, *factors) = (
            moe.draw_rows(rng, dtype, (240, k)),
            moe.draw_routing(rng, sizes, 240, 40),
        )
        d_out = rng.standard_normal((40, n), "f4")
        out, gradients = both_passes(x, weights, factors, sizes, index, d_out)
        assert_close(out, moe.finalize(x, real, sizes, index, 40, *factors))
        wanted = moe.finalize_gradients(x, real, sizes, index, *factors, d_out)[:2]
        assert_trees_close(gradients, wanted, max(float(jnp.finfo(dtype).eps), 1e-5))


@pytest.mark.parametrize(("k", "m", "n"), [(1093, 53, 21), (64, 7, 300)])
def test_the_mx_matmul(on_driver, k, m, n, rng):
    def operand(columns, dtype):
        codes = rng.integers(120, 130, (-(-k // 32), columns), "u1")
        codes[0, 1] = 255
        return MXArray(rng.standard_normal((k, columns)).astype(dtype), codes)

    call = rng.standard_normal((m, n), "f4"), operand(m, mx.E4M3), operand(n, mx.E5M2)
    mx.assert_product(mx_matmul_add(*call, implementation="cpu"), *call)


def test_a_planted_overrun_is_reported(built):
    """A kernel trusts shapes, so with a row too few it reads past the end of `d_rows`."""
    driver, ones = built("avx2-gcc-asan-ubsan")["grouped_matmul"], np.ones((9, 16), "f4")
    inputs = {"x": ones, "offsets": np.int32([0, 9]), "d_rows": ones[:8]}
    outputs = {"out": jax.ShapeDtypeStruct((1, 16, 16), np.float32)}
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        driver.run("weight_gradient", inputs, outputs, {}, threads=1)


@pytest.mark.parametrize(
    ("variant", "compiler"),
    [
        ("avx512_bf16", "g++"),
        ("avx512", "clang++"),
        pytest.param("avx512_bf16", "clang++", marks=pytest.mark.slow),
        pytest.param("avx512", "g++", marks=pytest.mark.slow),
    ],
)
def test_avx512_compiles_to_its_instructions(variant, compiler):
    def assembly(kernels):
        command = [compiler, *build.unit_arguments(kernels.unit(VARIANTS[variant])), "-S", "-o-"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    with ThreadPoolExecutor() as pool:
        for kernels, text in zip(
            precompile.KERNELS, pool.map(assembly, precompile.KERNELS), strict=True
        ):
            assert "%zmm" in text and ("vdpbf16ps" in text) == (variant == "avx512_bf16")
            assert ("vpdpbusd" in text) == (kernels.name == "grouped_matmul")
