"""A model on a mesh gives one device's results."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxaclnn import models
from tests.support import assert_same_bits, assert_trees_close, mesh, refused

pytestmark = pytest.mark.extended

OFFSETS = np.array([0, 3, 3, 12, 13, 17, 22])


def results(model, adapters, tokens):
    def total(adapters, model):
        each = models.log_probs(model, tokens, OFFSETS, adapters=adapters)
        return each.sum(), each

    return jax.jit(jax.grad(total, has_aux=True))(adapters, model)


@pytest.mark.parametrize(
    ("axes", "kind", "attention_ranks"),
    [({"data": 2, "expert": 2}, AxisType.Explicit, None), ({"ranks": 4}, AxisType.Auto, 2)],
)
def test_scores_gradients_and_tokens(axes, kind, attention_ranks, folder, rng):
    model, tokens = models.load(folder, weights="w4a16"), rng.integers(0, 11, 24)
    adapters = models.init_adapters(model, jax.random.key(0), rank=2)
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("f4"), adapters)
    prompts, options = [[2, 3, 4], [5]], {"new_tokens": 6, "adapters": adapters}
    options |= {"temperature": 1.0, "key": jax.random.key(3)}
    want, completions = results(model, adapters, tokens), models.generate(model, prompts, **options)

    devices = jax.make_mesh(tuple(axes.values()), tuple(axes), (kind,) * len(axes))
    spread = models.split(model, devices, attention_ranks=attention_ranks)
    held = spread.loops[0][0].experts.down.scale.addressable_shards
    counts = [int(np.asarray(x.data)[0].any((1, 2)).sum()) for x in held]
    assert counts == ([0, 0, 3, 2] if attention_ranks else [2, 2, 1, 0])
    assert_trees_close(results(spread, adapters, tokens), want)
    with jax.set_mesh(devices):
        assert_trees_close(models.generate(spread, prompts, **options), completions)


@pytest.mark.optimized
def test_w4a8_keeps_its_bits(folder, rng):
    model, tokens = models.load(folder, weights="w4a8"), rng.integers(0, 11, 24)
    spread = models.split(model, mesh(ranks=3), attention_ranks=1)
    assert_same_bits(models.logits(spread, tokens, OFFSETS), models.logits(model, tokens, OFFSETS))


def test_bad_arguments(folder):
    model = models.load(folder)
    with refused("attention_ranks"):
        models.split(model, mesh(ranks=2), attention_ranks=2)
    with refused("mesh"):
        models.split(model, jax.devices())
    with refused("model"):
        models.split(models.split(model, mesh(ranks=2)), mesh(ranks=2))
