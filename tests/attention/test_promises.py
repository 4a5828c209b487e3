"""The promises that every back end keeps, for attention."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import checkify

from jaxaclnn import ATTENTION_RESIDUALS, aclnn, varlen_attention
from tests.ascend.harness import beyond
from tests.attention import oracle
from tests.attention.harness import (
    SMALL_TILES,
    each_backend,
    each_backend_and_transformation,
    expected,
    run,
    traits,
)
from tests.attention.oracle import offsets
from tests.backends import assert_transforms_on, cpu_params, is_interpreted
from tests.support import assert_close, assert_same_bits, f64, mesh, scratch_bytes

CU = [0, 3, 8]


@jax.jit(static_argnums=4)
def checked(q, k, v, cu, backend):
    return checkify.checkify(lambda cu: varlen_attention(q, k, v, cu, implementation=backend))(cu)


@each_backend
@pytest.mark.sampled(promises=[1])
def test_one_compile_serves_all_lengths_and_dropout_keys(backend, rng):
    traces = []

    @jax.jit
    @jax.grad
    def step(x, cu, key):
        traces.append(None)
        options = {
            "dropout_rate": traits(backend).dropout,
            "dropout_key": key,
            "implementation": backend,
        }
        return varlen_attention(x, x, x, cu, is_causal=True, **options).sum()

    x = rng.standard_normal((16, 1, 4)).astype(traits(backend).dtype)
    for seed, lengths in enumerate([[16, 0, 0, 0], [1, 7, 8, 0], [4, 4, 4, 3]]):
        grad = np.asarray(step(x, offsets(lengths), jax.random.key(seed)))
        assert grad[: sum(lengths)].any() and not grad[sum(lengths) :].any()
    assert len(traces) == 1


@pytest.mark.optimized
@each_backend
@pytest.mark.sampled(promises=[2, 3])
def test_padding_is_inert_and_runs_repeat(backend, rng):
    arrays = traits(backend).draw(rng, [3, 5], rows=(12, 12))
    got = out, lse, *grads = run(backend, *arrays, CU, is_causal=True)
    assert not any(x[8:].any() for x in (out, *grads)) and (lse[8:] == -np.inf).all()
    for _ in range(3):
        assert_same_bits(run(backend, *map(np.nan_to_num, arrays), CU, is_causal=True), got)


@each_backend
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(4), ids=["query", "key", "value", "cotangent"])
@pytest.mark.sampled(promises=[2])
def test_a_bad_number_shows_where_it_is_seen_and_nowhere_else(backend, operand, bad, rng):
    arrays = traits(backend).draw(rng, [3, 5], rows=(12, 12))
    clean = run(backend, *arrays, CU, is_causal=True)
    arrays[operand][5, 0, 1] = bad
    out, lse, dq, dk, dv = got = run(backend, *arrays, CU, is_causal=True)

    reached = np.zeros((12, 4), bool)
    reached[(slice(5, 8), slice(2)) if operand in (1, 2) else (5, 0)] = True
    np.testing.assert_array_equal(np.isnan(dq).any(-1), reached)
    np.testing.assert_array_equal(np.isnan(out).any(-1), reached & (operand != 3))
    assert np.isnan(dk[3:6, 0]).all() and np.isnan(dv[3:6, 0]).all()
    assert_same_bits([x[~reached] for x in (out, lse, dq)], [x[~reached] for x in clean[:3]])
    for untouched in (np.s_[:3], np.s_[8:], np.s_[:, 1]):
        assert_same_bits([x[untouched] for x in got[3:]], [x[untouched] for x in clean[3:]])


@each_backend
@pytest.mark.parametrize(
    ("rows", "cu_q", "cu_kv"),
    [
        beyond("T = 0", (0, 4), [0, 0], [0, 4]),
        beyond("T = 0", (4, 0), [0, 3], [0, 0]),
        beyond("B = 0", (4, 4), [0], [0]),
    ],
    ids=["no_queries", "no_keys", "no_sequences"],
)
def test_empty_arrays(backend, rows, cu_q, cu_kv, rng):
    call = (
        *traits(backend).draw(rng, np.diff(cu_q).tolist(), np.diff(cu_kv).tolist(), rows=rows),
        cu_q,
        cu_kv,
    )
    sinks = np.arange(4, dtype="f4")
    traits(backend).assert_close(
        run(backend, *call, sinks=sinks), expected(oracle.native(*call, sinks=sinks))
    )


@each_backend_and_transformation
@pytest.mark.sampled(promises=[5])
def test_transformations(backend, transformation, rng):
    options = {"is_causal": True, "alibi_slopes": np.linspace(0, 1, 4, dtype="f4")}

    def step(q, k, v, dy, cu):
        def attend(q, k, v):
            return varlen_attention(q, k, v, cu, implementation=backend, **options)

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(dy)

    examples = [
        (*traits(backend).draw(rng, n, rows=(12, 12)), offsets(n)) for n in ([3, 5], [11, 0])
    ]
    results = [oracle.native(*example, **options) for example in examples]
    wanted = [(r.out, r.dq, r.dk, r.dv) for r in results]
    assert_transforms_on(backend, transformation, step, examples, wanted, traits(backend).tolerance)


@each_backend
def test_gradient_through_vmap_with_shared_keys(backend, rng):
    q, k, v, dy = traits(backend).draw(rng, [3, 5])

    def total(k):
        attend = jax.vmap(lambda q: varlen_attention(q, k, v, CU, implementation=backend))
        return (attend(np.stack([q, 2 * q])) * dy[None]).sum()

    want = sum(oracle.native(each, k, v, dy, CU).dk for each in (q, 2 * q))
    traits(backend).assert_close(jax.grad(total)(k), want)


@each_backend
def test_heads_split_over_devices_need_no_communication(backend, rng):
    arrays = traits(backend).draw(rng, [3, 5], heads=(8, 4))
    options = {
        "is_causal": True,
        "dropout_rate": traits(backend).dropout,
        "dropout_key": jax.random.key(1),
    }

    def shard(q, k, v, dy):
        def total(q, k, v):
            first = jax.lax.axis_index("heads") * 2
            out = varlen_attention(
                q, k, v, CU, head_offset=first, implementation=backend, **options
            )
            return (out * dy).sum()

        return jax.grad(total, (0, 1, 2))(q, k, v)

    spec = P(None, "heads")
    split = jax.jit(jax.shard_map(shard, mesh=mesh(heads=4), in_specs=spec, out_specs=spec))
    compiled = split.lower(*arrays).compile()
    traits(backend).assert_close(compiled(*arrays), run(backend, *arrays, CU, **options)[2:])
    assert "all-gather" not in compiled.as_text() and "all-reduce" not in compiled.as_text()


@each_backend
def test_replicated_keys_get_the_sum_of_all_shards_gradients(backend, rng):
    q, k, v, dy = traits(backend).draw(rng, [3, 5], heads=(4, 1))
    split = jax.shard_map(
        lambda q, k: varlen_attention(q, k, v, CU, implementation=backend),
        mesh=mesh(heads=2),
        in_specs=(P(None, "heads"), P()),
        out_specs=P(None, "heads"),
    )
    dk = jax.jit(jax.grad(lambda k: (split(q, k) * dy).sum()))(k)
    traits(backend).assert_close(dk, oracle.native(q, k, v, dy, CU).dk)


@each_backend
@pytest.mark.parametrize(
    ("bad", "harmless", "complaint"),
    [
        ([2, 3, 8], [0, 3, 8], "start with 0"),
        ([0, 6, 4], [0, 6, 6], "never decrease"),
        ([0, -5, 4], [0, 0, 4], "never decrease"),
        ([0, 3, 2**31 - 1], [0, 3, 12], "at most 12"),
    ],
)
@pytest.mark.sampled(promises=[6, 7])
def test_bad_traced_offsets_are_harmless_and_reported(backend, bad, harmless, complaint, rng):
    arrays = q, k, v, _ = traits(backend).draw(rng, [12])
    got = run(backend, *arrays, bad, is_causal=True)
    assert_same_bits(got, run(backend, *arrays, harmless, is_causal=True))
    if is_interpreted(backend):
        return  # checkify cannot follow an interpreter; tests/compiled tries it on the kernels
    assert complaint in checked(q, k, v, np.array(bad, "i4"), backend)[0].get()
    assert checked(q, k, v, np.array(harmless, "i4"), backend)[0].get() is None


@pytest.mark.optimized
def test_memory_is_linear_and_the_program_does_not_grow():
    def step(q, k, v, cu):
        def total(q, k, v):
            return varlen_attention(q, k, v, cu, is_causal=True).astype(jnp.float32).sum()

        return jax.grad(total, (0, 1, 2))(q, k, v)

    def shapes(tokens, sequences):
        x = jax.ShapeDtypeStruct((tokens, 32, 128), jnp.bfloat16)
        return x, x, x, jax.ShapeDtypeStruct((sequences + 1,), jnp.int32)

    def program(tokens, sequences):
        return jax.jit(step).lower(*shapes(tokens, sequences)).as_text()

    large = shapes(2**20, 2048)
    assert large[0].size > 2**31
    assert scratch_bytes(step, *large) <= 4 * 3 * 2 * large[0].size
    # Few sequences and many find their rows in different ways, so each is compared with its kind.
    for fewer, more in ((8, 64), (256, 2048)):
        largest = program(2**20, more)
        assert program(4096, fewer).count("\n") == largest.count("\n")
        # Nothing is flattened, so no index is larger than a row's number.
        assert max(map(int, re.findall(r"(\d+)x", largest))) == 2**20


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", *cpu_params()])
def test_a_sequence_past_element_2_to_the_31_equals_itself_alone(backend, rng):
    last, k = (rng.standard_normal((512, n, 128)).astype(jnp.bfloat16) for n in (32, 1))
    large = jax.jit(lambda x: jnp.pad(x, ((2**19, 0), (0, 0), (0, 0))))(last)
    spread, only_last = np.arange(1026) * 512, [0] * 1025 + [512]
    options = {"is_causal": True, "align": "top_left", "implementation": backend}

    @jax.jit
    def as_queries(q, cu_q, cu_kv):
        out, pull_back = jax.vjp(
            lambda q, k, v: varlen_attention(q, k, v, cu_q, cu_kv, **options), q, k, k
        )
        dq, dk, dv = pull_back(q)
        return out[-512:], dq[-512:], jnp.stack([dk, dv])

    @jax.jit
    def as_keys(k, cu_q, cu_kv):
        return varlen_attention(last, k, k, cu_q, cu_kv, **options)

    alone = (last, [0, 512], [0, 512])
    got, want = as_queries(large, spread, np.array(only_last)), as_queries(*alone)
    assert_same_bits(got[:2], want[:2])
    # The CPU kernels cut a larger batch into larger jobs, whose sums may round the other way.
    np.testing.assert_allclose(f64(got[2]), f64(want[2]), 2**-7 if backend == "cpu" else 0)
    assert_same_bits(as_keys(large, np.array(only_last), spread), as_keys(*alone))


def test_a_checkpoint_policy_can_keep_the_forward_pass(rng):
    x = rng.standard_normal((8, 2, 4)).astype("f4")

    def total(x):
        return (varlen_attention(x, x, x, CU, implementation=SMALL_TILES) ** 2).sum()

    def dots(function):
        return jax.jit(jax.value_and_grad(function)).lower(x).as_text().count("dot_general")

    policy = jax.checkpoint_policies.save_only_these_names(ATTENTION_RESIDUALS)
    assert dots(total) == dots(jax.checkpoint(total, policy=policy)) < dots(jax.checkpoint(total))


def test_a_few_programs_serve_eager_calls_with_any_number_of_sequences(rng, caplog):
    q, k, v, dy = oracle.draw(rng, [24], heads=(2, 1))
    for count in range(9, 17):
        cu = np.linspace(0, 24, count + 1).astype("i4")
        options = {"is_causal": True, "prefix_lengths": np.arange(count) % 3}
        options["key_ranges"] = np.zeros(24, "i4"), np.full(24, 2, "i4")
        with jax.log_compiles(count > 9):
            got = varlen_attention(q, k, v, cu, **options)
            ends = {"actual_seq_qlen": cu[1:], "actual_seq_kvlen": cu[1:]}
            *_, vendors = aclnn.flash_attention_varlen_score_v2(q, k, v, **ends)
        assert_close(vendors, oracle.native(q, k, v, dy, cu, scale=1).out)
        assert_close(got, oracle.native(q, k, v, dy, cu, **options).out)
    assert "Compiling" not in caplog.text


def test_known_offsets_give_the_gradients_of_traced_ones(rng):
    (q, k, v, dy), slopes = oracle.draw(rng, [2, 3, 4], [4, 1, 4]), rng.random((3, 4), "f4")

    @jax.grad
    def gradient(slopes, *cu):
        options = {"alibi_slopes": slopes, "align": "bottom_right"}
        return (varlen_attention(q, k, v, *cu, **options) * dy).sum()

    cu = offsets([2, 3, 4]), offsets([4, 1, 4])
    assert_close(gradient(slopes, *cu), jax.jit(gradient)(slopes, *cu))
