"""What only the GPU kernels have: their tiles, their lists of jobs and their buffers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaclnn import AmpereAttentionTiles, GpuAttentionTiles, aclnn, varlen_attention
from jaxaclnn.attention.formula.ranges import key_ranges
from jaxaclnn.attention.formula.scores import Scoring
from jaxaclnn.attention.gpu.jobs import ALIGNMENT, Job, Side
from jaxaclnn.attention.hopper import schedule
from jaxaclnn.attention.hopper.tiles import TILE
from jaxaclnn.attention.problem import Band, Problem
from jaxaclnn.core import compat
from tests.attention import oracle
from tests.attention.harness import expected, run, traits
from tests.attention.oracle import draw, offsets
from tests.backends import kernel_params
from tests.support import assert_same_bits, assert_trees_close, refused

needs_kernels = pytest.mark.skipif(not compat.HAS_INTERPRETERS, reason="needs jax 0.12")
SHORT_STEPS = [
    *kernel_params("gpu", GpuAttentionTiles(32, 32, 32, 2, 2)),
    *kernel_params("ampere", AmpereAttentionTiles((128, 32), (128, 32), (128, 32))),
]


@pytest.mark.parametrize(
    "bad",
    [
        {"forward_keys": 96},
        {"backward_keys": 256},
        {"backward_rows": 64.0},
        {"stages": 1},
        {"blocks": 0},
        {"interpret": "yes"},
    ],
    ids=str,
)
def test_tiles_that_cannot_work_are_refused(bad):
    with refused(*bad):
        GpuAttentionTiles(**bad)


def trace_both_passes(tiles, size=64, dtype="float16", **options):
    def total(x):
        return varlen_attention(x, x, x, [0, 300], implementation=tiles, **options).sum()

    jax.eval_shape(jax.grad(total), jax.ShapeDtypeStruct((300, 2, size), dtype))


@needs_kernels
def test_steps_beyond_shared_memory_and_float32_are_refused():
    with refused("implementation"):
        trace_both_passes(GpuAttentionTiles(interpret=True), size=256)
    with pytest.raises(NotImplementedError, match="takes bfloat16 and float16, not float32"):
        trace_both_passes("pallas_gpu_interpret", dtype="float32")


ROWS, STEP, HEADS, GROUP, BLOCKS = 6 * TILE, 64, 4, 2, 5


@functools.partial(jax.jit, static_argnums=0)
def planned(band, query_offsets, key_offsets):
    ranges = key_ranges(Problem(query_offsets, key_offsets, 1.0, band), ROWS)
    return ranges, schedule.plan(Side(ROWS, ranges), STEP, heads=HEADS, group=GROUP, blocks=BLOCKS)


@pytest.mark.parametrize("band", [Band(), Band(after=0, bottom_right=True), Band(300, 9)], ids=str)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 380), st.integers(0, 600)), min_size=2, max_size=2)
)
def test_jobs_cover_each_pair_once_and_mask_only_where_they_must(band, lengths):
    (start, stop), lists = jax.device_get(planned(band, *map(offsets, zip(*lengths, strict=True))))
    key = np.arange(1200 + STEP)
    seen, done = (key >= start[:, None]) & (key < stop[:, None]), []
    for own in lists:
        steps = Job(*own.T).steps
        count = np.count_nonzero(steps)
        assert steps[:count].all() and count < len(steps)
        assert (steps[:-1:2] >= steps[1::2]).all()
        for job in map(Job._make, own[:count]):
            tile = seen[job.first : job.first + TILE]
            firsts = np.asarray(job.start_of(np.arange(job.steps, dtype="i4"), STEP))
            blocks = [tile[:, first : first + STEP] for first in firsts]
            assert len(set(firsts)) == job.steps and not (firsts % ALIGNMENT).any()
            assert sum(block.sum() for block in blocks) == tile.sum()
            assert [block.all() for block in blocks] == [n >= job.masked for n in range(job.steps)]
            ends = (blocks[pick(firsts)] for pick in (np.argmin, np.argmax))
            assert job.steps == 1 or all(block.any() for block in ends)
            done.append((job.head, job.first))
    assert sorted(done) == [(n, first) for n in range(HEADS) for first in range(0, ROWS, TILE)]


@pytest.mark.parametrize("heads", [8, 16, 28])
@pytest.mark.parametrize("lengths", [[8192, *[256] * 32], [*[256] * 96, 8192]], ids=["1", "2"])
def test_one_long_sequence_among_short_ones_is_shared_evenly(lengths, heads):
    @jax.jit
    def steps(cu):
        ranges = key_ranges(Problem(cu, cu, 1.0, Band(after=0)), sum(lengths))
        jobs = schedule.plan(Side(sum(lengths), ranges), 128, heads=heads, group=1, blocks=132)
        return Job(*jobs.T).steps.sum(0)

    by_block = np.asarray(steps(offsets(lengths)))
    assert by_block.sum() == heads * (64 * 65 // 2 + 3 * (len(lengths) - 1))
    assert by_block.max() <= 1.1 * by_block.mean()


@pytest.mark.parametrize("cap", [0.5, 50.0, 100.0, 101.0, 1e6])
def test_the_soft_cap_without_the_gpus_own_tanh(cap):
    sizes = np.logspace(-3, 8, 999, dtype="f4")
    dots = np.concatenate([-sizes, np.float32([0, np.inf, -np.inf]), sizes])
    scoring = Scoring(1.0, cap, False, False, 1.0, 1.0, coarse_tanh=True)
    got = jax.jit(lambda x: scoring.scores(x, None, None))
    assert "tanh" not in str(jax.make_jaxpr(got)(dots))
    np.testing.assert_allclose(got(dots), cap * np.tanh(np.float64(dots) / cap), 1e-5, 5e-5)


@pytest.mark.parametrize("backend", SHORT_STEPS)
def test_nan_at_the_start_of_a_tile_is_cleaned_for_steps_that_begin_before_it(backend, rng):
    """The second tile's steps start 8 keys before it, so the last one reaches into the third."""
    clean = [rng.standard_normal((268, 1, 8)).astype(jnp.bfloat16) for _ in range(4)]
    spoiled = [np.concatenate([x[:256], np.full_like(x[256:], np.nan)]) for x in clean]
    cu = [0, 120, 256, 268]
    got, want = (run(backend, *arrays, cu, is_causal=True) for arrays in (spoiled, clean))
    assert_same_bits([x[:256] for x in got], [x[:256] for x in want])
    assert all(np.isnan(x[256:]).all() for x in got)


@pytest.mark.parametrize("backend", SHORT_STEPS)
@pytest.mark.parametrize("operand", range(3), ids=["query", "key", "value"])
def test_nan_that_the_callers_statistics_do_not_show_stays_in_its_sequence(backend, operand, rng):
    *qkv, d_out = (rng.standard_normal((16, 1, 64)).astype(jnp.bfloat16) for _ in range(4))
    options = {"actual_seq_qlen": [8, 16], "actual_seq_kvlen": [8, 16]}
    top, total, _, out = aclnn.flash_attention_varlen_score_v2(*qkv, **options)
    options |= {"softmax_max": top, "softmax_sum": total, "attention_in": out}
    qkv[operand][12] = np.nan
    grads = aclnn.flash_attention_unpadding_score_grad_v2(
        *qkv, d_out, implementation=backend, **options
    )
    assert all(np.isfinite(x[:8]).all() for x in grads[:3])


@pytest.fixture
def releases(monkeypatch):
    """While kernels are traced: for each release, whether a running wgmma reads that ring.

    The interpreter finishes a wgmma at once, so its race detector cannot tell.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxaclnn.pallas.ring import Ring

    running, found = [], []

    def memory(*refs):
        return {id(getattr(ref, "ref", ref)) for ref in refs}

    def wait(wait_n=0):
        del running[: max(len(running) - wait_n, 0)]

    def follow(function, record):
        def followed(*args, **options):
            result = function(*args, **options)
            record(*args, **options)
            return result

        return followed

    def release(ring, slot):
        found.append(any(read & memory(*ring.buffers.values()) for read in running))

    for owner, name, record in [
        (plgpu, "wgmma", lambda _, *operands: running.append(memory(*operands))),
        (plgpu, "wgmma_accumulator_load", lambda _, wait_n: wait(wait_n)),
        (Ring, "release", release),
    ]:
        monkeypatch.setattr(owner, name, follow(getattr(owner, name), record))
    run_state = pl.run_state
    monkeypatch.setattr(pl, "run_state", lambda body: follow(run_state(body), lambda _: wait()))
    jax.clear_caches()
    yield found
    jax.clear_caches()


@needs_kernels
@pytest.mark.parametrize("size", [64, 256])
def test_no_buffer_is_released_under_a_running_wgmma(releases, size):
    dropout = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)} if size == 64 else {}
    trace_both_passes("pallas_gpu_interpret", size, **dropout)
    assert len(releases) > 12 and not any(releases)


@needs_kernels
def test_a_planted_early_release_is_found(releases, monkeypatch):
    from jaxaclnn.attention.hopper import products

    finished = products.finished
    monkeypatch.setattr(products, "finished", lambda x, later=0: finished(x, later=2 * later))
    trace_both_passes("pallas_gpu_interpret")
    assert any(releases)


@pytest.mark.parametrize("backend", kernel_params("gpu", GpuAttentionTiles(32, 32, 32, 3, 3)))
def test_short_steps_wrap_round_three_stages_with_a_mask_at_both_ends(backend, rng):
    call = (*traits(backend).draw(rng, [5, 290], heads=(1, 1), rows=(301, 301)), offsets([5, 290]))
    options = {"local_window_size": (170, 11)}
    want = expected(oracle.native(*call, **options))
    traits(backend).assert_close(run(backend, *call, **options), want)


@pytest.mark.parametrize(
    "backend",
    [*kernel_params("gpu", GpuAttentionTiles()), *kernel_params("ampere", AmpereAttentionTiles())],
)
def test_bfloat16_products_that_overflow_float32_stay_in_their_sequence(backend, rng):
    arrays = draw(rng, [5], heads=(1, 1), widths=(64, 6), rows=(11, 11), dtype=jnp.bfloat16)
    want = expected(oracle.native(*arrays, [0, 5]))
    huge = [np.where(np.isnan(x), 3e38 * rng.choice([-1, 1], x.shape), x) for x in arrays]
    got = run(backend, *(x.astype(jnp.bfloat16) for x in huge), [0, 5, 8])
    for rows in (slice(5), slice(8, None)):
        assert_trees_close([x[rows] for x in got], [x[rows] for x in want], 2e-2)


@pytest.mark.stand_in("interpreter")
@pytest.mark.parametrize(("family", "counts"), [("H100", [2, 11, 4]), ("AMPERE", [2, 9, 4])])
def test_the_benchmark_runs_every_entrant(family, counts, monkeypatch, capsys):
    """With stand-ins for cuDNN and for JAX's kernel, whose real calls are in tests/compiled."""
    from benchmarks import attention_gpu, timing

    monkeypatch.setattr(timing, "race", lambda timers: {name: timers[name]() for name in timers})
    monkeypatch.setattr(attention_gpu, "jax_kernel", lambda *_, **__: lambda q, k, v, _: q * k * v)
    setup = getattr(attention_gpu, family)
    tiny = setup._replace(
        batches={"1k": [4, 4], "mixed": [5, 2, 1]},
        heads=1,
        size=8,
        calls=1,
        ours=f"{setup.ours}_interpret",
        padded="xla",
        forward_sweep=setup.forward_sweep[:1],
        backward_sweep=setup.backward_sweep[:1],
    )
    with jax.numpy_dtype_promotion("standard"):  # jax.nn needs it
        attention_gpu.measure(tiny)
    printed = capsys.readouterr().out
    assert [printed.count(x) for x in ("target", " us, ", "with {")] == counts
