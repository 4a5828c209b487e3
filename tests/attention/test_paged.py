"""`paged_attention` and `write_pages` on each back end, against NumPy float64."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.experimental import checkify

from jaxaclnn import (
    AmpereAttentionTiles,
    AttentionTiles,
    GpuAttentionTiles,
    TpuAttentionTiles,
    explain,
    paged_attention,
    write_pages,
)
from jaxaclnn.core import compat
from tests.attention import pages
from tests.backends import (
    assert_transforms_on,
    cpu_params,
    each,
    each_with_transformation,
    examples,
    is_for_gpu,
    is_pallas,
    kernel_params,
)
from tests.moe.oracle import among_nan
from tests.support import (
    assert_close,
    assert_same_bits,
    assert_trees_close,
    refused,
    scratch_bytes,
)

TILES = AttentionTiles(((4, 8), (1, 8)))
KERNELS = [
    *kernel_params("tpu", TpuAttentionTiles((128, 128), cores=2)),
    *kernel_params("gpu", GpuAttentionTiles(64, stages=2, blocks=6)),
    *kernel_params("ampere", AmpereAttentionTiles((64, 64), stages=3, blocks=6)),
]
FAST = [*cpu_params(), pytest.param(TILES, id="xla"), *KERNELS]
each_backend = each([*FAST, pytest.param("reference", id="reference")])
each_writer = each([*cpu_params(), pytest.param("xla", id="xla")])
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


class Traits(NamedTuple):
    """How a test adapts to a back end."""

    dtype: str = "float32"  # the most precise that it takes
    widths: tuple = (8, 6)
    page_multiple: int = 1
    stretch: int = 1  # what makes 45 keys span several steps, and 25 tokens several tiles

    def draw(self, rng, q_lengths, kv_lengths, page_size, *, rows, keys, **options):
        """A case whose table has room for so many `keys` a sequence."""
        size = page_size * self.page_multiple if page_size % self.page_multiple else page_size
        options = {"dtype": jnp.dtype(self.dtype), "widths": self.widths} | options
        return pages.draw(
            rng, q_lengths, kv_lengths, size, rows=rows, most=-(-keys // size), **options
        )


def traits(backend):
    if isinstance(backend, TpuAttentionTiles):
        return Traits(widths=(128, 128), stretch=6)
    if is_for_gpu(backend):
        return Traits("float16", (64, 32), page_multiple=8, stretch=4)
    return Traits()


@functools.cache
def compiled(backend, **static):
    return jax.jit(
        functools.partial(paged_attention, return_lse=True, implementation=backend, **static)
    )


def assert_matches(got, want):
    assert_trees_close(got, (want.out, want.lse))


def mixed(rng, backend=None, page_size=8, **options):
    """Two single tokens, a first chunk, a later one, an idle sequence, and padding."""
    lengths = [1, 9, 0, 17, 1], [290, 9, 5, 150, 1]
    return traits(backend).draw(rng, *lengths, page_size, rows=30, keys=300, **options)


@each_backend
@pytest.mark.parametrize(
    ("page_size", "options"),
    [(1, {}), (3, {"local_window_size": (5, 0)}), (16, {"is_causal": False})],
)
@examples(
    lengths=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 45)), min_size=4, max_size=4),
    seed=st.integers(0, 999),
)
def test_any_lengths(backend, page_size, options, lengths, seed):
    rng, own = np.random.default_rng(seed), traits(backend)
    lengths = np.transpose(lengths) ** 2 * own.stretch // [[6], [45]]  # some stay short
    case = own.draw(rng, *lengths, page_size, rows=25 * own.stretch, keys=45 * own.stretch)
    assert_matches(compiled(backend, **options)(*case.call), case.wanted(**options))


@pytest.mark.sampled
@each_backend
def test_every_option(backend, rng):
    case, static = mixed(rng, backend), {"scale": 0.7, "logit_softcap": 2.0, "is_causal": False}
    traced = {"alibi_slopes": rng.random((5, 4), "f4") / 64, "sinks": rng.random(4, "f4")}
    traced |= {"key_scale": np.float32([0.5, 3]), "value_scale": np.float32(-1.5)}
    traced["local_window_size"] = np.int32([270, 3])
    got = compiled(backend, **static)(*case.call, **traced)
    assert_matches(got, case.wanted(**static, **traced))


@each(FAST, lambda backend: not is_pallas(backend))
@pytest.mark.parametrize(
    ("dtype", "cache"),
    [
        ("bfloat16", "bfloat16"),
        ("float16", "float32"),
        ("float32", "bfloat16"),
        ("bfloat16", E4M3),
        ("float32", E5M2),
    ],
)
def test_types(backend, dtype, cache, rng):
    case = mixed(rng, backend, 7, dtype=jnp.dtype(dtype), cache=jnp.dtype(cache), widths=(40, 19))
    got = compiled(backend)(*case.call)
    assert got[0].dtype == dtype
    assert_matches(got, case.wanted())


@each(KERNELS)
@pytest.mark.parametrize(
    ("dtype", "cache"), [("bfloat16", "bfloat16"), ("bfloat16", E5M2), (None, E4M3)]
)
def test_the_kernels_types(backend, dtype, cache, rng):
    types = {"dtype": jnp.dtype(dtype or traits(backend).dtype), "cache": jnp.dtype(cache)}
    case = mixed(rng, backend, 32, heads=(8, 8), **types)
    got = compiled(backend)(*case.call)
    assert got[0].dtype == types["dtype"]
    assert_matches(got, case.wanted())


@pytest.mark.optimized
@each(FAST)
@pytest.mark.parametrize("cache", [E4M3, E5M2])
def test_every_fp8_code(backend, cache):
    """Each head of each sequence has one key: twelve hold the finite codes, the rest a bad one."""
    own, codes = traits(backend), np.arange(256, dtype="u1")
    depth, width = own.widths
    finite = np.isfinite(codes.view(cache).astype("f4"))
    rows = np.zeros((16, 4, width), "u1")
    rows[:12] = np.resize(codes[finite], rows[:12].shape)
    rows[12:].reshape(16, width)[:, 0] = np.resize(codes[~finite], 16)
    values = np.repeat(rows.view(cache)[:, None], 8, 1)
    call = np.zeros((16, 4, depth), own.dtype), np.zeros((16, 8, 4, depth), cache), values
    out, _ = compiled(backend)(*call, np.arange(16)[:, None], np.arange(17), np.ones(16, "i4"))
    np.testing.assert_array_equal(out[:12].astype("f4"), values[:12, 0].astype("f4"))
    assert np.isnan(out[12:]).all()


@each(KERNELS)
@pytest.mark.parametrize("heads", [(3, 1), (160, 1)], ids=str)
def test_tiles_that_cut_through_a_tokens_heads(backend, heads, rng):
    chunk = 300 // heads[0]
    case = traits(backend).draw(
        rng, [1, chunk], [700, 400], 128, rows=chunk + 2, keys=700, heads=heads
    )
    assert_matches(compiled(backend)(*case.call), case.wanted())


@each(FAST, lambda backend: not is_pallas(backend))
@pytest.mark.parametrize("heads", [(32, 1), (6, 2)])
def test_latent_attentions_head_sizes(backend, heads, rng):
    sizes = {"heads": heads, "widths": (576, 512), "rows": 4, "most": 3}
    case = pages.draw(rng, [1, 3], [37, 20], 16, **sizes)
    assert_matches(compiled(backend)(*case.call), case.wanted())


@each_backend
def test_shared_pages_and_a_plain_cache(backend, rng):
    case = traits(backend).draw(rng, [1], [11], 16, rows=1, keys=16)
    q, keys, values, table, *_ = case.call
    got = compiled(backend)(
        np.tile(q, (2, 1, 1)), keys, values, np.tile(table, (2, 1)), [0, 1, 2], [11, 11]
    )
    for row in np.asarray(got[0]):
        assert_close(row[None], case.wanted().out)


@each_backend
def test_pages_behind_a_window_may_be_freed(backend, rng):
    case = traits(backend).draw(rng, [1, 3], [30, 30], 8, rows=4, keys=32)
    q, keys, values, table, *rest = case.call
    for pool in (keys, values):
        pool[table[:, :2]] = pool[table[:, 2], :5] = np.nan
    table[:, :2] = -7
    got = paged_attention(
        q, keys, values, table, *rest, local_window_size=6, implementation=backend
    )
    assert_close(got, case.wanted(local_window_size=6).out)


@each_backend
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("pool", [1, 2], ids=["key", "value"])
def test_nan_reaches_only_the_rows_that_see_it(backend, bad, pool, rng):
    call = mixed(rng, backend).call
    clean, _ = compiled(backend)(*call)
    table = call[3]
    call[pool][table[0, 35], 0, 1, 2] = call[pool][table[3, 18], 4, 0, -1] = bad
    spoiled = np.zeros((30, 4), bool)
    spoiled[0, 2:] = spoiled[25:27, :2] = True
    out, lse = map(np.asarray, compiled(backend)(*call))
    assert np.isnan(out[spoiled]).all() and np.isnan(lse[spoiled]).all()
    assert_same_bits(out[~spoiled], np.asarray(clean)[~spoiled])


@each(KERNELS)
@pytest.mark.parametrize("pool", [1, 2], ids=["key", "value"])
def test_an_infinity_that_a_whole_tile_sees_spoils_no_other_tile(backend, pool, rng):
    """Such a step skips the cleaning of values, and workers take over both sequences' tiles."""
    call = traits(backend).draw(rng, [64, 64], [330, 500], 64, rows=128, keys=512).call
    clean, _ = compiled(backend)(*call)
    call[pool][call[3][1, 5], 0, 0, 0] = -np.inf
    spoiled = np.zeros((128, 4), bool)
    spoiled[64:, :2] = True
    out, lse = map(np.asarray, compiled(backend)(*call))
    assert np.isnan(out[spoiled]).all() and np.isnan(lse[spoiled]).all()
    assert_same_bits(out[~spoiled], np.asarray(clean)[~spoiled])


@pytest.mark.optimized
@each(cpu_params())
def test_a_sequences_bits_do_not_depend_on_the_batch(backend, rng):
    q, keys, values, table, offsets, lengths = call = mixed(rng).call
    whole, _ = compiled(backend)(*call)
    for b in (0, 3):
        rows = slice(*offsets[b : b + 2])
        own = table[b : b + 1], [0, len(q[rows])], lengths[b : b + 1]
        assert_same_bits(compiled(backend)(q[rows], keys, values, *own)[0], whole[rows])


@each_backend
@pytest.mark.parametrize("page", pages.JUNK)
def test_a_bad_traced_page_reads_as_zeros_and_is_reported(backend, page, rng):
    case = mixed(rng, backend)
    attend = checkify.checkify(compiled(backend))
    assert attend(*case.call)[0].get() is None
    case.call[3][[0, 3], 1] = page
    for rows in case.packed[1:3]:
        rows[8:16] = rows[312:320] = 0
    error, got = attend(*case.call)
    assert "page_table" in error.get()
    assert_matches(got, case.wanted())
    with refused("page_table"):
        paged_attention(*case.call)


@each_backend
def test_bad_traced_lengths_are_clipped_and_reported(backend, rng):
    case = traits(backend).draw(rng, [1, 2], [8, 0], 8, rows=3, keys=8)
    error, got = checkify.checkify(compiled(backend))(*case.call[:5], np.int32([2**31 - 1, -5]))
    assert "kv_lengths" in error.get()
    assert_matches(got, case.wanted())


def write_and_attend(backend, q, keys, values, table, offsets, lengths, new_keys):
    writer = backend if isinstance(backend, str) else "xla"
    keys = write_pages(keys, new_keys, table, offsets, lengths, implementation=writer)
    return [paged_attention(q, keys, values, table, offsets, lengths, implementation=backend)]


@each_with_transformation(FAST)
def test_transformations(backend, transformation, rng):
    calls, wanted = [], []
    for q_lengths, kv_lengths in (([1, 4], [7, 4]), ([2, 0], [11, 3])):
        case = traits(backend).draw(rng, q_lengths, kv_lengths, 8, rows=6, keys=24)
        _, keys, _, _, cu_q, cu_kv = case.packed
        new = np.full((6, *keys.shape[1:]), np.nan, keys.dtype)
        for b, count in enumerate(q_lengths):
            last = slice(cu_kv[b + 1] - count, cu_kv[b + 1])
            keys[last] = new[cu_q[b] : cu_q[b + 1]] = keys[last] + 1
        calls.append((*case.call, new))
        wanted.append([case.wanted().out])
    step = functools.partial(write_and_attend, backend)
    assert_transforms_on(backend, transformation, step, calls, wanted, 1e-5)


def test_there_is_no_gradient(rng):
    q, keys, values, *rest = mixed(rng).call
    with pytest.raises(NotImplementedError, match="paged_attention has no gradient"):
        jax.grad(lambda q: paged_attention(q, keys, values, *rest).sum())(q)
    with pytest.raises(NotImplementedError, match="write_pages has no gradient"):
        jax.grad(lambda rows: write_pages(keys, rows, *rest).sum())(q[:, :2])


@each_writer
@pytest.mark.parametrize("cache", ["float32", "bfloat16", E4M3])
def test_writing(backend, cache, rng):
    before = rng.standard_normal((6, 3, 2, 5)).astype(jnp.dtype(cache))
    rows, table = rng.standard_normal((8, 2, 5), "f4"), np.int32([[4, 1], [9, 9], [-1, 5], [0, 77]])
    write = jax.jit(functools.partial(write_pages, implementation=backend))
    error, got = checkify.checkify(write)(before, rows, table, [0, 3, 3, 4, 6], [5, 2, 4, 4])
    want = before.copy()
    want[[4, 1, 1, 5, 0], [2, 0, 1, 0, 2]] = rows[:5].astype(want.dtype)  # the sixth has a bad page
    assert_same_bits(got, want)
    assert "page_table" in error.get()


@each_writer
@pytest.mark.parametrize("page", [-1, 2])
def test_a_row_whose_known_page_does_not_exist_is_not_written(backend, page):
    pool, rows = jnp.zeros((2, 1, 1, 1)), np.float32([1, 2]).reshape(2, 1, 1)
    got = write_pages(pool, rows, [[page, 0]], [0, 2], [2], implementation=backend)
    assert got.ravel().tolist() == [2, 0]


@each_writer
@pytest.mark.parametrize(("length", "want"), [(3, [0, 1]), (2**31 - 1, [0, 0]), (-(2**31), [0, 0])])
def test_rows_beyond_the_table_overwrite_nothing(backend, length, want):
    write = jax.jit(functools.partial(write_pages, implementation=backend))
    rows = np.float32([1, 2]).reshape(2, 1, 1)
    assert write(jnp.zeros((1, 2, 1, 1)), rows, [[0]], [0, 2], [length]).ravel().tolist() == want


@pytest.mark.optimized
@each(FAST)
def test_a_layer_of_a_stack_reads_no_other_layer(backend, rng):
    """The bad entries would be pages of the layers on either side."""
    q, keys, values, table, *rest = mixed(rng, backend).call
    table[[0, 3], 1] = -1, len(keys)
    got = compiled(backend)(q, *among_nan((keys, values)), table, *rest, layer=1)
    assert np.isfinite(got[0]).all()
    assert_same_bits(got, compiled(backend)(q, keys, values, table, *rest))


@each_writer
@pytest.mark.parametrize(("layer", "written"), [(1, 1), (-1, 0), (3, 2)])
def test_a_layer_of_a_stack_writes_no_other_layer(backend, layer, written):
    write = jax.jit(functools.partial(write_pages, implementation=backend))
    rows, want = np.float32([1, 2, 3, 4]).reshape(4, 1, 1), np.zeros((3, 2, 1, 1, 1), "f4")
    error, got = checkify.checkify(write)(want, rows, [[-1, 1, 2]], [0, 4], [4], layer=layer)
    want[written, 1] = 2
    assert_same_bits(got, want)
    assert error.get()


def test_a_bad_layer_is_refused_or_reported(rng):
    q, keys, values, *rest = mixed(rng).call
    pools = among_nan((keys, values), 2)
    for name, given, layer in [
        *(("layer", pools, layer) for layer in (-1, 3, 1.0, [1])),
        ("key_pages", pools, None),
        ("key_pages", (keys, values), 0),
        ("value_pages", (pools[0], pools[1][1:]), 0),
    ]:
        with refused(name):
            paged_attention(q, *given, *rest, layer=layer)
    error, got = checkify.checkify(compiled(None))(q, *pools, *rest, layer=3)
    assert "layer" in error.get() and np.isfinite(got[0]).all()


def test_fp8_saturates():
    rows = np.float32([1e6, -500, np.inf, np.nan]).reshape(1, 1, 4)
    got = write_pages(jnp.zeros((1, 1, 1, 4), E4M3), rows, [[0]], [0, 1], [1])
    np.testing.assert_array_equal(got.astype("f4").ravel(), [448, -448, np.nan, np.nan])


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("backend", "cache"),
    [
        *((x.id, cache) for x in cpu_params() for cache in ("float32", "bfloat16", E4M3)),
        ("xla", "float32"),
    ],
)
@pytest.mark.parametrize("layers", [(), (2,)], ids=["pool", "stack"])
def test_a_scan_of_steps_never_copies_the_cache(backend, cache, layers):
    def decode(pool, rows, table):
        def step(pool, length):
            place = table, np.arange(3), jnp.full(2, length)
            options = {"layer": length % 2 if layers else None, "implementation": backend}
            pool = write_pages(pool, rows, *place, **options)
            return pool, paged_attention(rows, pool, pool, *place, **options)

        return jax.lax.scan(step, pool, jnp.arange(1, 5))

    pool = jax.ShapeDtypeStruct((*layers, 2**14, 16, 2, 64), cache)
    arrays = pool, np.ones((2, 2, 64), "f4"), np.zeros((2, 2**13), "i4")
    memory = jax.jit(decode, donate_argnums=0).lower(*arrays).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.size * pool.dtype.itemsize
    assert memory.temp_size_in_bytes < pool.size / 16


@pytest.mark.optimized
@pytest.mark.parametrize("cache", ["float16", *["bfloat16"] * compat.GATHERS_BFLOAT16])
def test_xla_reads_narrow_pages_without_widening_the_pool(cache):
    pool = jax.ShapeDtypeStruct((2**14, 16, 2, 64), cache)
    place = np.zeros((2, 2**13), "i4"), np.arange(3), np.ones(2, "i4")
    attend = functools.partial(paged_attention, implementation="xla")
    assert scratch_bytes(attend, np.ones((2, 2, 64), "f4"), pool, pool, *place) < pool.size / 16


def test_other_fp8_types_take_xla(rng):
    case = mixed(rng, cache=jnp.dtype(jnp.float8_e4m3fnuz))
    assert explain(paged_attention, *case.call)[0].backend == "xla"
    assert_matches(compiled(None)(*case.call), case.wanted())


def test_refusals(rng):
    q, keys, values, table, offsets, lengths = call = mixed(rng).call
    for place, name, value in [
        (0, "query", q[..., :3]),
        (0, "key_pages", q[:, :3]),
        (1, "key_pages", keys[0]),
        (1, "key_pages", keys.view("i4")),
        (2, "value_pages", values[1:]),
        (3, "page_table", table[1:]),
        (4, "cu_seqlens_q", offsets + 1),
        (5, "kv_lengths", lengths + 300),
        (5, "kv_lengths", lengths[1:]),
    ]:
        with refused(name):
            paged_attention(*call[:place], value, *call[place + 1 :])
    with refused("key_scale"):
        paged_attention(*call, key_scale=np.ones(4))
    with refused("rows"):
        write_pages(keys, q, table, offsets, lengths)
    with refused("kv_lengths"):
        write_pages(keys, q[:, :2], table, offsets, lengths // 2)
