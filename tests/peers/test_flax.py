"""Our attention inside Flax's own layer, and our types in its checkpoints and Orbax's.

Flax rests on private parts of JAX and may not import with the newest, so it is kept with the peers.
"""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jaxaclnn
from benchmarks import moe_transformer
from jaxaclnn import flax_attention, from_arrays, to_arrays
from tests import manual
from tests.moe.stored_forms import STORED_FORMS
from tests.sharding import transformer
from tests.sharding.meshes import grid
from tests.support import assert_close, assert_same_bits, assert_trees_close, largest, refused


@pytest.fixture(params=["cpu", "xla"])
def layers(request):
    """Makes two Flax layers with equal weights: one with our attention, and one with Flax's."""

    def make(**options):
        options = {"num_heads": 2, "in_features": 8, "decode": False, **options}
        attention_fn = functools.partial(flax_attention, implementation=request.param)
        return [
            nnx.MultiHeadAttention(rngs=nnx.Rngs(0), **options, **choice)
            for choice in ({"attention_fn": attention_fn}, {})
        ]

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield make


def test_training_a_flax_layer_with_two_batch_axes(layers, rng):
    x = rng.standard_normal((2, 3, 7, 8), "f4")
    mask = nnx.make_causal_mask(x[..., 0])
    step = nnx.jit(nnx.value_and_grad(lambda layer: (layer(x, mask=mask) ** 2).sum()))
    ours, theirs = map(step, layers())
    # Softmax ignores the keys' bias, so its gradient is zero but for rounding.
    for _, gradients in (ours, theirs):
        key = gradients["key"]
        assert largest(key.pop("bias")[...]) < 1e-5 * largest(key["kernel"][...])
    assert_trees_close(ours, theirs)


def test_decoding_with_a_flax_layer(layers, rng):
    x = rng.standard_normal((2, 3, 8), "f4")
    decoder, whole = layers(decode=True)[0], layers()[1]
    decoder.init_cache(x.shape)
    steps = jnp.concatenate([decoder(x[:, t : t + 1]) for t in range(3)], 1)
    assert_close(steps, whole(x, mask=nnx.make_causal_mask(x[..., 0])))


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_in_a_flax_layer(layers, broadcast, rng):
    x = np.tile(rng.standard_normal((1, 7, 8), "f4"), (2, 1, 1))
    layer, plain = layers(dropout_rate=0.5, broadcast_dropout=broadcast)
    assert_close(layer(x, deterministic=True), plain(x, deterministic=True))
    first, second = (layer(x, deterministic=False, rngs=nnx.Rngs(seed)) for seed in (1, 2))
    assert not np.allclose(first, second)
    assert np.allclose(first[0], first[1], atol=1e-5) == broadcast


PAGES = [page for page in manual.PAGES if any(map(manual.needs_peers, manual.examples(page)))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_example(page):
    manual.run(manual.examples(page))


@pytest.mark.costly
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("second", moe_transformer.AXES)
def test_the_manuals_transformer_equals_plain_jax_on_one_device(second, dtype):
    example = types.ModuleType("example")
    exec(manual.examples(manual.ROOT / "docs/training.md")[0], vars(example))
    axes, mesh = example.Axes(*moe_transformer.AXES[second]), grid(data=2, **{second: 4})
    _, *batch = moe_transformer.arrays(transformer.SIZES)
    usual = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with jax.set_mesh(mesh), usual[0], usual[1]:
        graph, state = nnx.split(example.Transformer(axes, nnx.Rngs(0)))
        step = jax.value_and_grad(lambda state, *batch: nnx.merge(graph, state).loss(*batch, dtype))
        placed = state, *jax.device_put(batch, jax.P(axes.batch))
        compiled = jax.jit(step).lower(*placed).compile()
        got = compiled(*placed)
    parameters = jax.device_get(nnx.to_pure_dict(state))
    transformer.assert_as_plain_jax(got, (parameters, *batch), dtype)
    transformer.assert_gathers_only_router_scores(compiled, transformer.SIZES)


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_variables_are_taken_as_what_they_hold(transform, rng):
    x, up, down = (rng.standard_normal(s, "f4") for s in ((32, 8), (2, 8, 8), (2, 4, 8)))
    plain = [jnp.asarray(x), jaxaclnn.quantize_int4(up), jnp.asarray(down), jaxaclnn.mx_quantize(x)]

    def model(x, up, down, mx):
        ids = np.arange(32)[:, None] % 2
        return (
            jaxaclnn.expert_layer(x, ids, np.ones((32, 1), "f4"), up, down),
            jaxaclnn.varlen_attention(down, down, down, [0, 2]),
            jaxaclnn.mx_matmul_add(jnp.ones((8, 8)), mx, mx),
        )

    boxed = [box(x) for box, x in zip((nnx.Param, nnx.Variable) * 2, plain, strict=True)]
    assert_trees_close(transform(model)(*boxed), model(*plain))


@pytest.fixture
def saved_and_target(rng):
    """A tree, and one that the quantizers would give for it: with no offsets, and in E4M3."""
    w = rng.standard_normal((2, 8, 8), "f4")
    weights = [jaxaclnn.quantize_int4(w), jaxaclnn.quantize_int8_weights(w)]
    target = {"weights": weights, "mx": jaxaclnn.mx_quantize(w), "plain": w}
    with_offsets = [dataclasses.replace(x, offset=x.scale + 1) for x in weights]
    mx = jaxaclnn.mx_quantize(w, axis=1, dtype=jnp.float8_e5m2)
    return target | {"weights": with_offsets, "mx": mx}, target


def assert_same_tree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bits(got, want)


def test_flaxs_bytes_keep_what_the_target_lacks(saved_and_target):
    for saved, target in (saved_and_target, saved_and_target[::-1]):
        assert_same_tree(serialization.from_bytes(target, serialization.to_bytes(saved)), saved)
    int4, int8 = saved["weights"]
    with refused("state"):
        serialization.from_bytes(int4, serialization.to_bytes(int8))


@pytest.mark.parametrize("draw", STORED_FORMS.values(), ids=STORED_FORMS)
def test_all_weights_go_through_flaxs_bytes_and_orbax(draw, rng, tmp_path):
    saved, target = (jax.device_put(draw(rng, (2, 32, 8))[0]) for _ in range(2))
    assert_same_tree(serialization.from_bytes(target, serialization.to_bytes(saved)), saved)
    arrays = to_arrays(saved)
    assert_same_tree(
        from_arrays(serialization.msgpack_restore(serialization.to_bytes(arrays))), saved
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", arrays)
        checkpointer.wait_until_finished()
        assert_same_tree(from_arrays(checkpointer.restore(tmp_path / "saved")), saved)


def test_orbax_restores_plain_arrays_whole_or_raises(saved_and_target, tmp_path):
    saved, target = map(to_arrays, saved_and_target)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        assert_same_tree(from_arrays(checkpointer.restore(tmp_path / "saved")), saved_and_target[0])
        with pytest.raises(ValueError, match=r"Int4Weights\.offset"):
            checkpointer.restore(tmp_path / "saved", saved | {"weights": target["weights"]})
