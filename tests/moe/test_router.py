"""From a router's logits to each token's experts, against NumPy float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jaxaclnn import choose_experts
from tests.backends import cpu_params
from tests.sharding.meshes import collectives, grid, place
from tests.support import (
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    assert_transforms,
    assert_trees_close,
    f64,
    refused,
)

EXPERTS = 60
BIAS = np.random.default_rng(1).uniform(-0.3, 0.3, EXPERTS).astype("f4")
DEEPSEEK = {"scoring": "sigmoid", "bias": BIAS, "groups": 5, "top_groups": 2, "scale": 2.5}
ROUTERS = {
    "softmax": {},
    "raw_softmax": {"normalize": False, "bias": BIAS / 9, "scale": 0.3},
    "raw_sigmoid": {"scoring": "sigmoid", "normalize": False},
    "deepseek": DEEPSEEK,
    "groups_of_one": {"groups": EXPERTS, "top_groups": 9},
}
each_router = pytest.mark.parametrize("options", ROUTERS.values(), ids=ROUTERS)


def wanted(
    logits, k, scoring="softmax", normalize=True, bias=0, groups=1, top_groups=None, scale=1
):
    ids, weights = [], []
    for row in np.exp(f64(logits)):
        scores = row / (row.sum() if scoring == "softmax" else 1 + row)
        merits, runs = scores + f64(bias), np.split(np.arange(len(row)), groups)
        runs.sort(key=lambda run: -np.sort(merits[run])[-2:].sum())
        ids.append(sorted(np.concatenate(runs[:top_groups]), key=lambda e: (-merits[e], e))[:k])
        weights.append(scale * scores[ids[-1]] / (scores[ids[-1]].sum() if normalize else 1))
    return np.array(ids), np.array(weights)


@pytest.fixture
def logits(rng):
    return 2 * rng.standard_normal((8, EXPERTS), "f4")


@each_router
def test_choices_and_weights(options, logits):
    got = choose_experts(logits, 6, **options)
    assert [x.dtype for x in got] == [np.int32, np.float32]
    assert_trees_close(got, wanted(logits, 6, **options))


@each_router
def test_the_gradient_is_that_of_the_formula(options, logits, rng):
    cotangent, step = rng.standard_normal((8, 6), "f4"), 1e-7 * rng.standard_normal(logits.shape)
    gradient = jax.jit(jax.grad(lambda x: (choose_experts(x, 6, **options)[1] * cotangent).sum()))
    above, below = (wanted(logits + sign * step, 6, **options)[1] for sign in (1, -1))
    assert_close((f64(gradient(logits)) * step).sum(1), ((above - below) / 2 * cotangent).sum(1))


def test_the_bias_has_no_gradient(logits):
    gradient = jax.grad(lambda bias: choose_experts(logits, 6, bias=bias)[1][:, 0].sum())
    assert_close(gradient(BIAS), 0 * BIAS)


@pytest.mark.parametrize("options", [{}, DEEPSEEK | {"bias": 0 * BIAS}])
def test_the_earlier_of_equals_wins(options, rng):
    logits = rng.choice([-1, -0.0, 0.0], (8, EXPERTS)).astype(jnp.bfloat16)
    assert_trees_close(choose_experts(logits, 6, **options), wanted(logits, 6, **options))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_may_round_to_zero_or_one(scoring):
    logits = np.float32([[-np.inf, -301, -300], [200, 300, 301]])
    ids, weights = choose_experts(logits, 2, scoring=scoring)
    assert ids.tolist() == [[2, 1]] * 2
    assert_close(weights, wanted(logits, 2, scoring)[1])


@each_router
@pytest.mark.parametrize("nan", [np.nan, -np.nan], ids=["positive", "negative"])
def test_a_nan_shows_in_its_row_alone(options, nan, logits):
    clean = choose_experts(logits, 6, **options)
    logits = logits.copy()
    logits[0, 17] = nan
    ids, weights = got = [np.asarray(x) for x in choose_experts(logits, 6, **options)]
    assert_same_bits([x[1:] for x in got], [np.asarray(x)[1:] for x in clean])
    assert np.isnan(weights[0]).all() and len(set(ids[0]) & set(range(EXPERTS))) == 6


def test_no_tokens_and_one_expert():
    assert [x.shape for x in choose_experts(np.ones((0, EXPERTS)), 6, **DEEPSEEK)] == [(0, 6)] * 2
    assert [x.tolist() for x in choose_experts([[3]], 1)] == [[[0]], [[1]]]


@pytest.mark.optimized
@pytest.mark.parametrize("backend", cpu_params())
@pytest.mark.parametrize("name", ["softmax", "raw_softmax", "deepseek"])
def test_a_tokens_bits_do_not_depend_on_the_batch(backend, name, rng):
    logits = 2 * rng.standard_normal((5000, EXPERTS), "f4")
    together = [np.asarray(x) for x in choose_experts(logits, 6, **ROUTERS[name])]
    for count in (1, 7, 513) * 50:
        some = rng.permutation(5000)[:count]
        got = choose_experts(logits[some], 6, **ROUTERS[name])
        assert_same_bits(got, [x[some] for x in together])


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name, logits):
    function, examples = functools.partial(choose_experts, k=6, **DEEPSEEK), [logits, -logits]
    want = [wanted(x, 6, **DEEPSEEK) for x in examples]
    assert_transforms(name, function, [(x,) for x in examples], want)


def test_float64_is_narrowed(logits):
    with jax.enable_x64(True):
        got = choose_experts(f64(logits), 6, bias=f64(BIAS))
    assert [x.dtype for x in got] == [np.int32, np.float32]
    assert_trees_close(got, wanted(logits, 6, bias=BIAS))


def test_an_export_takes_any_number_of_tokens(logits):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"t, {EXPERTS}"), "f4")
    exported = jax.export.export(jax.jit(lambda x: choose_experts(x, 6, **DEEPSEEK)))(shape)
    assert_trees_close(exported.call(logits), wanted(logits, 6, **DEEPSEEK))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["raw_softmax", "deepseek"])
def test_split_tokens_stay_on_their_devices(name, logits):
    def step(x):
        gradient = jax.grad(lambda x: choose_experts(x, 6, **ROUTERS[name])[1][:, 0].sum())
        return choose_experts(x, 6, **ROUTERS[name]), gradient(x)

    with jax.set_mesh(grid()):
        got, kinds = collectives(step, place(grid(), logits, P("data")))
    assert_trees_close(got, jax.jit(step)(logits))
    assert not kinds and {jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves(got)} == {"data"}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(("logits", {"logits": x}) for x in (np.ones(8), np.ones((2, 8), "i4"))),
        *(("k", {"k": k}) for k in (0, 9, 2.0)),
        ("k", {"k": 3, "groups": 4, "top_groups": 1}),
        ("scoring", {"scoring": "tanh"}),
        ("normalize", {"normalize": "yes"}),
        ("bias", {"bias": np.ones(7)}),
        *(("groups", {"groups": groups}) for groups in (0, 3)),
        *(("top_groups", {"groups": 2, "top_groups": kept}) for kept in (0, 3)),
        ("scale", {"scale": np.inf}),
    ],
)
def test_refusals(name, changes):
    with refused(name):
        choose_experts(**{"logits": np.ones((2, 8)), "k": 2} | changes)
