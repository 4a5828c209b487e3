"""What the four types of quantized weights do alike."""

import dataclasses
import functools
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import P

import jaxaclnn
from jaxaclnn import Fp4Weights, Fp8Weights, Int4Weights, Int8Weights, from_arrays, to_arrays
from tests.moe import oracle
from tests.moe.packers import E8M0
from tests.moe.stored_forms import STORED_FORMS
from tests.support import assert_close, assert_same_bits, mesh, refused, stack

pytestmark = pytest.mark.optimized

K = 32
each_format = pytest.mark.parametrize("draw", STORED_FORMS.values(), ids=STORED_FORMS)


def assert_same_weights(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bits(got, want)


def test_the_bit_layouts():
    words = np.array([[[0x7F1098E2, 0x80000000]]], np.uint32)
    weights = Int4Weights.from_packed(words, np.ones((1, 1, 16)))
    assert weights.unpack().ravel().tolist() == [2, -2, -8, -7, 0, 1, -1, 7] + [0] * 7 + [-8]
    weights = Fp4Weights(np.full((1, K, 1), 0x7F1098E2, "i4"), np.ones((1, 1, 8), E8M0))
    assert weights.dequantize()[0, 0].tolist() == [1, -4, -0.0, -0.5, 0, 0.5, -6, 6]


@pytest.mark.parametrize("kind", [Int4Weights, Int8Weights])
def test_unpack_gives_the_integers(kind, rng):
    integers = rng.integers(-8, 8, (3, 2, 4, 8), "i1")
    weights = kind(
        oracle.pack(integers) if kind is Int4Weights else integers, np.ones((3, 2, 2, 8))
    )
    np.testing.assert_array_equal(weights.unpack(), integers, strict=True)
    with refused(kind.__name__):
        jax.tree.map(np.float32, weights).unpack()


@pytest.mark.parametrize(
    ("quantize", "bits"),
    [
        (jaxaclnn.quantize_mxfp4, 4.25),
        (jaxaclnn.quantize_nvfp4, 4.5),
        (jaxaclnn.quantize_fp8, 8.25),
        (functools.partial(jaxaclnn.quantize_int4, group_size=128), 4.25),
        (functools.partial(jaxaclnn.quantize_int8_weights, group_size=128), 8.25),
    ],
)
def test_bits_a_weight(quantize, bits):
    w = jax.ShapeDtypeStruct((128, 2048, 768), jnp.bfloat16)
    weights = jax.eval_shape(quantize, w)
    assert weights.shape == w.shape
    stored = sum(8 * x.size * x.dtype.itemsize for x in jax.tree.leaves(weights))
    assert stored / w.size == bits + (32 / 2048 if quantize is jaxaclnn.quantize_nvfp4 else 0)


@each_format
@pytest.mark.parametrize(
    "reshape",
    [lambda x: x, lambda x: stack([x, x, x]), lambda x: jax.tree.map(lambda y: y[0], x)],
    ids=["layer", "stack", "expert"],
)
def test_leading_axes_are_kept(draw, reshape, rng):
    (first, left), (second, right) = (reshape(draw(rng, (2, K, n))) for n in (8, 16))
    kind = type(first)
    assert first.shape == left.shape
    got = jax.jit(kind.dequantize)(first)
    assert got.dtype == jnp.float32
    assert_close(got, left, 2e-7)
    joined = jax.jit(kind.concatenate)([first, second])
    assert jax.tree.map(lambda x: x.dtype, joined) == jax.tree.map(lambda x: x.dtype, first)
    assert_close(joined.dequantize(), np.concatenate([left, right], -1), 2e-7)
    if len(first.shape) != 3:
        with refused("weights"):
            jaxaclnn.grouped_matmul(np.ones((2, K), "f4"), first, [1, 1])


@each_format
def test_scan_takes_one_layer_of_a_stack(draw, rng):
    layers, real = stack([draw(rng, (2, K, 8)) for _ in range(3)])
    x = rng.standard_normal((2, K), "f4")
    multiply = functools.partial(jaxaclnn.grouped_matmul, implementation="xla")
    got = jax.lax.map(lambda layer: multiply(x, layer, [1, 1]), layers)
    assert_close(got, np.einsum("ek,lekn->len", x, real))


@each_format
@pytest.mark.parametrize("spec", [P("x"), P(None, None, "x")], ids=["experts", "columns"])
def test_one_spec_splits_every_part(draw, spec, rng):
    weights, real = draw(rng, (2, K, 16))
    by_shard = jax.shard_map(
        type(weights).dequantize, mesh=mesh(x=2), in_specs=spec, out_specs=spec
    )
    assert_close(jax.jit(by_shard)(weights), real, 2e-7)


@pytest.mark.parametrize(
    "names", [("int4", "int4_offsets"), ("nvfp4", "nvfp4_divisor"), ("fp8_e8m0", "fp8_bfloat16")]
)
def test_parts_that_differ_join_exactly(names, rng):
    parts = [STORED_FORMS[name](rng, (2, K, 8))[0] for name in names]
    want = np.concatenate([part.dequantize() for part in parts], -1)
    np.testing.assert_array_equal(type(parts[0]).concatenate(parts).dequantize(), want)


def test_joining_keeps_every_code():
    codes = np.arange(256, dtype="u1").reshape(1, 1, 256)
    half = Fp8Weights(codes, codes.view(E8M0))
    for joined, part in zip(
        *map(jax.tree.leaves, (Fp8Weights.concatenate([half, half]), half)), strict=True
    ):
        np.testing.assert_array_equal(np.asarray(joined)[..., 256:].astype("f4"), part.astype("f4"))


def test_parts_that_cannot_join_are_refused(rng):
    def draw(name, *shape):
        return STORED_FORMS[name](rng, shape)[0]

    good = draw("mxfp4", 2, K, 8)
    others = [("fp8", 2, K, 8), ("nvfp4", 2, K, 8), ("mxfp4", 1, K, 8), ("mxfp4", 2, K, 5)]
    for parts in (good, [], *([draw(*other), good] for other in others)):
        with refused("parts"):
            Fp4Weights.concatenate(parts)
    assert Fp4Weights.concatenate([good, draw("mxfp4", 2, K, 5)]).shape == (2, K, 13)


def last_part_cut(x):
    name = [name for name, part in vars(x).items() if part is not None][-1]
    return dataclasses.replace(x, **{name: getattr(x, name)[..., :0]})


@each_format
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), x),
        lambda x: jax.tree.map(lambda leaf: leaf.astype("f4").astype("i4"), x),
        lambda x: jax.tree.map(lambda leaf: leaf.swapaxes(1, 2), x),
        lambda x: dataclasses.replace(x, scale=x.scale[:1]),
        lambda x: dataclasses.replace(x, scale=x.scale[:, :1].repeat(3, 1)),
        last_part_cut,
    ],
    ids=["floats", "integers", "transposed", "experts", "groups", "columns"],
)
def test_every_reader_refuses_parts_that_disagree(draw, spoil, rng):
    good, x = draw(rng, (2, K, K))[0], np.ones((1, K), "f4")
    kind = type(good)
    readers = [
        (kind.__name__, kind.dequantize),
        ("parts", lambda w: kind.concatenate([good, w])),
        ("tree", to_arrays),
        ("weights", lambda w: jaxaclnn.grouped_matmul(x, w, [1, 0])),
        ("up", lambda w: jaxaclnn.expert_layer(x, [[0]], [[1]], w, good)),
        ("up", lambda w: jaxaclnn.expert_layer(x, [[0]], [[1]], (good, w), good)),
        ("down", lambda w: jaxaclnn.expert_layer(x, [[0]], [[1]], (good, good), w)),
    ]
    for name, read in readers:
        with refused(name):
            read(spoil(good))


@each_format
def test_a_cast_is_told_to_load_the_weights_again(draw, rng):
    cast = jax.tree.map(lambda leaf: leaf.astype("f4"), draw(rng, (2, K, 8))[0])
    assert cast.shape == (2, K, 8)
    with pytest.raises(jaxaclnn.AclnnError, match="keep them out of the cast"):
        cast.dequantize()


def through_export(weights):
    stored = jax.export.export(jax.jit(lambda x: x))(weights).serialize()
    return jax.export.deserialize(stored).call(weights)


def through_npz(weights):
    file = io.BytesIO()
    np.savez(file, **to_arrays(weights))
    return from_arrays(dict(np.load(io.BytesIO(file.getvalue()))))


def through_safetensors(weights):
    stored = safetensors.numpy.save(jax.device_get(to_arrays(weights)))
    return from_arrays(safetensors.numpy.load(stored))


@each_format
@pytest.mark.parametrize(
    "through",
    [
        through_export,
        through_npz,
        through_safetensors,
        pytest.param(lambda x: pickle.loads(pickle.dumps(x)), id="pickle"),
    ],
)
def test_saving_and_loading_keep_every_bit(draw, through, rng):
    layer = jax.device_put(draw(rng, (2, K, 8))[0])
    for weights in (layer, stack([layer, layer])):
        loaded = through(weights)
        assert loaded.shape == weights.shape
        assert_same_weights(loaded, weights)


@each_format
def test_arrays_that_to_arrays_did_not_write_are_refused(draw, rng):
    arrays = jax.device_get(to_arrays(draw(rng, (2, K, 8))[0]))
    scale = next(key for key in arrays if ".scale" in key)
    without, plain = {x: arrays[x] for x in arrays if x != scale}, scale.partition("_")[0]
    for spoiled in (
        without,
        arrays | {"bias": 1},
        arrays | {f"{plain}_bfloat16" if scale == plain else plain: arrays[scale]},
        without | {f"{plain}_float8_e5m2": arrays[scale]},
        jax.tree.map(np.float32, arrays),
    ):
        with refused("tree"):
            from_arrays(spoiled)


def test_from_packed_refuses_what_does_not_fit():
    words = np.zeros((2, 6, 1), "i4")
    for name, arguments in [
        ("w", (words.astype("i1"), np.ones((2, 1, 8)))),
        ("w", (words.astype("i8") + 2**32, np.ones((2, 1, 8)))),
        ("w", ([[[2**32]]], np.ones((1, 1, 8)))),
        ("scale", (words, np.ones((2, 8)))),
        ("scale", (words, np.ones((2, 4, 8)))),
        ("scale", (words, np.ones((2, 1, 8), np.int64))),
        ("offset", (words, np.ones((2, 2, 8)), np.ones((2, 1, 8)))),
    ]:
        with refused(name):
            Int4Weights.from_packed(*arguments)


def test_fp8_values_in_their_own_type_are_told_how_to_become_bits():
    with pytest.raises(ValueError, match=r"view\(jnp.uint8\)"):
        Fp8Weights(np.ones((1, 2, 2), jnp.float8_e4m3fn), np.ones((1, 1, 2), "f4")).dequantize()
