"""Context parallelism, against NumPy float64 and against one device."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import P

from jaxaclnn import AttentionTiles, ring_attention, varlen_attention
from jaxaclnn.attention.xla import passes
from jaxaclnn.core.sharding import like
from tests.attention import oracle
from tests.attention.harness import column, each_backend, expected, run, traits
from tests.attention.oracle import draw, offsets
from tests.attention.test_results import LENGTHS, MASKS
from tests.backends import cpu_params, examples, is_pallas
from tests.support import assert_same_bits, assert_trees_close, f64, mesh, refused

pytestmark = pytest.mark.extended

TILES = AttentionTiles(((4, 4),))
ROWS = P("tokens")


def both_passes(attend, q, k, v, dy, d_lse, cu, learned):
    result, pull_back = jax.vjp(lambda *xs: attend(*xs[:3], *cu, **xs[3]), q, k, v, learned)
    return *result, *pull_back((dy, d_lse))


@functools.cache
def on_ring(devices, **options):
    """Takes (q, k, v, dy, d_lse, offsets, learned) and gives out, lse and four gradients."""

    def attend(q, k, v, *cu, **learned):
        def shard(q, k, v, cu, learned):
            call = {"axis_name": "tokens", "return_lse": True, **options, **learned}
            return ring_attention(q, k, v, *cu, **call)

        specs = {"in_specs": (ROWS, ROWS, ROWS, P(), P()), "out_specs": ROWS}
        return jax.shard_map(shard, mesh=mesh(tokens=devices), **specs)(q, k, v, cu, learned)

    return jax.jit(functools.partial(both_passes, attend))


def zeros_for(q):
    return np.zeros(q.shape[:2], "f4")


@pytest.mark.costly
@pytest.mark.parametrize("backend", [pytest.param(TILES, id="xla"), *cpu_params()])
@pytest.mark.parametrize(
    ("mask", "devices"), [(mask, 3 + number % 2) for number, mask in enumerate(MASKS)]
)
@examples(q_lengths=LENGTHS, kv_lengths=LENGTHS, seed=st.integers(0, 999))
def test_range_masks_over_any_lengths(backend, mask, devices, q_lengths, kv_lengths, seed):
    rows = devices * 15, devices * 14  # a share may be odd
    arrays = draw(np.random.default_rng(seed), q_lengths, kv_lengths, rows=rows)
    cu = offsets(q_lengths), offsets(kv_lengths)
    options = {name: tuple(x) if np.ndim(x) else x for name, x in MASKS[mask].items()}
    got = on_ring(devices, implementation=backend, **options)(*arrays, zeros_for(arrays[0]), cu, {})
    assert_trees_close(got, expected(oracle.native(*arrays, *cu, **MASKS[mask])))


@pytest.mark.parametrize("prefix", [-(2**31), -1, 2**31 - 1])
def test_a_bad_traced_prefix_does_not_wrap(prefix, rng):
    q, k, v, dy = draw(rng, [12], [12], rows=(12, 12))

    def attend(q, k, v, prefix):
        options = {"is_causal": True, "prefix_lengths": prefix, "implementation": TILES}
        return ring_attention(q, k, v, [0, 12], axis_name="tokens", **options)

    specs = {"in_specs": (ROWS, ROWS, ROWS, P()), "out_specs": ROWS}
    got = jax.jit(jax.shard_map(attend, mesh=mesh(tokens=3), **specs))(q, k, v, np.int32([prefix]))
    want = oracle.native(q, k, v, dy, [0, 12], [0, 12], is_causal=prefix < 0)
    assert_trees_close(got, want.out)


def test_a_traced_window(rng):
    arrays, cu = draw(rng, [17, 7]), offsets([17, 7])
    step = on_ring(4, implementation=TILES)
    for window in [(0, 0), (7, 2), (2**31 - 1, 1)]:
        traced = {"local_window_size": np.int32(window)}
        *got, _ = step(*arrays, zeros_for(arrays[0]), (cu,), traced)
        want = expected(oracle.native(*arrays, cu, cu, local_window_size=window))
        assert_trees_close(tuple(got), want[:5])


@each_backend
@pytest.mark.beyond_ascend("soft cap")
def test_alibi_cap_sinks_and_dropout_equal_one_device(backend, rng):
    on, q_lengths, kv_lengths = traits(backend), [17, 0, 9], [21, 3, 5]
    arrays = on.draw(rng, q_lengths, kv_lengths, heads=(2, 1), rows=(30, 32))
    d_lse = np.where(np.isnan(arrays[0][..., 0]), np.nan, rng.standard_normal((30, 2))).astype("f4")
    learned = {"alibi_slopes": rng.random((3, 2), "f4"), "sinks": rng.standard_normal(2, "f4")}
    call = (*arrays, d_lse, (offsets(q_lengths), offsets(kv_lengths)), learned)
    options = {"is_causal": True, "align": "bottom_right", "logit_softcap": 2.0}
    options |= {"dropout_rate": 0.3, "head_offset": 5}
    key = jax.random.key(3)

    def on_shard(q, k, v, dy, d_lse, cu, learned):
        ring = {"axis_name": "tokens", "implementation": backend}
        attend = functools.partial(
            ring_attention, return_lse=True, dropout_key=key, **ring, **options
        )
        return both_passes(attend, q, k, v, dy, d_lse, cu, learned)

    specs = {"in_specs": (ROWS,) * 5 + (P(), P()), "out_specs": (ROWS,) * 5 + (P(),)}
    split = jax.jit(jax.shard_map(on_shard, mesh=mesh(tokens=2), **specs))
    whole = functools.partial(varlen_attention, return_lse=True, dropout_key=key, **options)
    got = split(*call)
    on.assert_close(got, both_passes(functools.partial(whole, implementation="reference"), *call))
    if not is_pallas(backend):
        assert_same_bits(split(*call), got)


def test_nan_stays_in_its_sequence(rng):
    arrays, cu = draw(rng, [9, 15]), offsets([9, 15])
    step = on_ring(4, is_causal=True, implementation=TILES)
    clean = step(*arrays, zeros_for(arrays[0]), (cu,), {})
    arrays[2][12] = np.nan
    out, *_ = got = step(*arrays, zeros_for(arrays[0]), (cu,), {})
    assert_same_bits([x[:9] for x in got[:5]], [x[:9] for x in clean[:5]])
    assert np.isnan(out).any((1, 2)).tolist() == [False] * 12 + [True] * 12


@pytest.mark.optimized
def test_bfloat16_is_as_good_as_the_plain_formula(rng):
    arrays, cu = draw(rng, [100, 28], widths=(32, 16), dtype=jnp.bfloat16), offsets([100, 28])
    got = on_ring(8, is_causal=True)(*arrays, zeros_for(arrays[0]), (cu,), {})
    assert_trees_close(got, expected(oracle.native(*arrays, cu, is_causal=True)))


@each_backend
@pytest.mark.sampled
@pytest.mark.beyond_ascend("pieces of a ring")
def test_no_piece_is_rounded_before_the_sum(backend):
    """The first piece's output needs nine bits, and each piece's gradient is 2^16."""

    def step(dtype, *columns):
        arrays = [column(np.broadcast_to(x, 8)).astype(dtype) for x in columns]
        return on_ring(2, implementation=backend)(*arrays, np.zeros((8, 1), "f4"), ([0, 8],), {})

    out, *_ = step(jnp.bfloat16, 0, 0, [256, 1, -256, 0, 0, 0, 0, 0], 0)
    assert f64(out).ravel().tolist() == [0.125] * 8
    if "float16" in traits(backend).low_types:
        _, _, dq, *_ = step(jnp.float16, 0, 64, [1] * 4 + [-1] * 4, 4096)
        assert f64(dq).ravel().tolist() == [0] * 8


@pytest.mark.parametrize("key_heads", [2, 1])
def test_heads_on_an_explicit_axis_that_the_shard_map_leaves_out(key_heads, rng):
    arrays, cu = draw(rng, [5, 7], heads=(4, key_heads)), offsets([5, 7])
    learned = {"alibi_slopes": rng.random(4, "f4"), "sinks": rng.standard_normal(4, "f4")}
    options = {"is_causal": True, "dropout_rate": 0.2, "dropout_key": jax.random.key(1)}
    options |= {"return_lse": True, "implementation": TILES}

    def attend(q, k, v, **learned):
        def shard(q, k, v, learned):
            return ring_attention(q, k, v, cu, axis_name="tokens", **options, **learned)

        specs = {"in_specs": (ROWS, ROWS, ROWS, P()), "out_specs": ROWS}
        return jax.shard_map(shard, axis_names={"tokens"}, **specs)(q, k, v, learned)

    call = *arrays, rng.standard_normal((12, 4), "f4")
    whole = functools.partial(varlen_attention, **options)
    want = jax.device_get(jax.jit(functools.partial(both_passes, whole))(*call, (cu,), learned))
    with jax.set_mesh(jax.make_mesh((2, 2), ("tokens", "heads"))):
        split = [jax.device_put(x, P("tokens", "heads") if x.shape[1] > 1 else ROWS) for x in call]

        @jax.jit
        def step(q, k, v, dy, d_lse, learned):
            result, pull_back = jax.vjp(lambda *xs: attend(*xs[:3], **xs[3]), q, k, v, learned)
            return *result, *pull_back(jax.tree.map(like, result, (dy, d_lse)))

        assert_trees_close(step(*split, learned), want)


def test_tokens_and_heads_on_two_axes_under_x64_and_remat(rng):
    arrays, cu = draw(rng, [5, 7]), offsets([5, 7])
    options = {"is_causal": True, "dropout_rate": 0.2, "dropout_key": jax.random.key(1)}

    @jax.checkpoint
    def shard(q, k, v):
        ring = {"axis_name": "tokens", "head_offset": 2 * jax.lax.axis_index("heads")}
        return ring_attention(q, k, v, cu, implementation=TILES, **ring, **options)

    spec = P("tokens", "heads")
    split = jax.shard_map(shard, mesh=mesh(tokens=3, heads=2), in_specs=spec, out_specs=spec)
    with jax.enable_x64(True):
        got = jax.jit(lambda *xs: jax.vjp(split, *xs[:3])[1](xs[3]))(*arrays)
    assert_trees_close(got, run(TILES, *arrays, cu, **options)[2:])


def test_causal_work_is_balanced_over_eight_devices(monkeypatch):
    tiles_of = collections.Counter()
    for_each_key_tile = passes._for_each_key_tile

    def counting(problem, operands, tiles, sequence, rows, body, carry):
        def counted(*arguments):
            device = jax.lax.axis_index("tokens")
            jax.debug.callback(lambda device: tiles_of.update([int(device)]), device)
            return body(*arguments)

        return for_each_key_tile(problem, operands, tiles, sequence, rows, counted, carry)

    monkeypatch.setattr(passes, "_for_each_key_tile", counting)
    x, tiles = np.ones((256, 1, 4), "f4"), AttentionTiles(((8, 8),))
    jax.block_until_ready(
        on_ring(8, is_causal=True, implementation=tiles)(x, x, x, x, zeros_for(x), ([0, 256],), {})
    )
    jax.effects_barrier()
    assert tiles_of.total() == 2 * np.tri(256 // 8).sum()  # what one device would compute
    assert max(tiles_of.values()) <= 1.15 * tiles_of.total() / 8


@pytest.mark.optimized
def test_memory_falls_with_the_number_of_devices():
    def bytes_on_each(devices):
        rows = jax.NamedSharding(mesh(tokens=devices), ROWS)
        x, lse = (
            jax.ShapeDtypeStruct(s, "f4", sharding=rows) for s in ((2**15, 2, 64), (2**15, 2))
        )
        step = on_ring(devices, is_causal=True, implementation=TILES)
        compiled = step.lower(x, x, x, x, lse, (np.int32([0, 2**15]),), {}).compile()
        assert "all-gather" not in compiled.as_text()
        return compiled.memory_analysis().temp_size_in_bytes

    assert bytes_on_each(8) < 0.3 * bytes_on_each(2)


def test_refusals():
    x = np.ones((4, 1, 4), "f4")
    with refused("axis_name"):
        ring_attention(x, x, x, [0, 4], axis_name="tokens")
    too_long = functools.partial(ring_attention, cu_seqlens_q=[0, 5], axis_name="tokens")
    with refused("cu_seqlens_q"):
        jax.shard_map(too_long, mesh=mesh(tokens=2), in_specs=ROWS, out_specs=ROWS)(x, x, x)
