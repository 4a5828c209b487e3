"""A checkpoint's folder: all of it is read, or one line says why not."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxaclnn
from jaxaclnn import models
from jaxaclnn.demo.__main__ import main
from jaxaclnn.models import checkpoint, loading, matrices, memory, stacks
from jaxaclnn.models.tensors import STRIP
from tests.models.conftest import CONFIG, assert_refused
from tests.support import assert_same_bits

pytestmark = pytest.mark.extended

INDEX = "model.safetensors.index.json"
NO_UNKNOWN_WORD = {"type": "WordLevel", "vocab": {"cat": 0}, "unk_token": "?"}
PANICKING = {"type": "Precompiled", "precompiled_charsmap": None}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY, SHARD = "model.layers.1.self_attn.q_proj", "model-00001-of-00002.safetensors"
TRANSFORMS = {"config_groups": {"u": {"apply": 5}}}


def assert_not_loaded(folder, cause):
    assert_refused(cause, models.load, folder)


def head_of(model):
    return model.head.matrices[0][0].T


def change_file(path, change):
    if change is None:
        path.unlink()
    elif isinstance(change, bytes):
        path.write_bytes(change)
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))


def quantized(**settings):
    return {"quantization_config": settings}


def header(entries):
    """A safetensors file with 8 bytes of data."""
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


def save(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return folder


@pytest.mark.parametrize(
    ("name", "change", "advice"),
    [
        ("config.json", {"model_type": "llama"}, "model_type 'llama'"),
        ("config.json", {"rope_parameters": {"rope_type": "llama3"}}, "rope_type 'llama3'"),
        ("config.json", {"model_type": ["mixtral"]}, "has model_type, and"),
        ("config.json", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("config.json", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("config.json", {"rope_parameters": {"rope_theta": 1e300}}, "no valid rope_theta"),
        ("config.json", {"num_local_experts": 2**31 - 1}, "not config.json's"),
        ("config.json", quantized(quant_method="bitsandbytes"), "'bitsandbytes'"),
        ("config.json", quantized(quant_method="gptq", bits=3), "bits: got 3"),
        ("config.json", quantized(quant_method="awq", version="gemv"), "'gemv'"),
        (
            "config.json",
            quantized(quant_method="compressed-tensors", transform_config=TRANSFORMS),
            "a quantization that is not read",
        ),
        ("hf_quant_config.json", b'{"quantization": {"quant_algo": "W4A8_AWQ"}}', "'W4A8_AWQ'"),
        ("hf_quant_config.json", b"", "hf_quant_config.json is missing or damaged"),
        ("config.json", {"attention_bias": True}, "has model.layers.0.self_attn.q_proj.bias"),
        ("config.json", {"hidden_size": None}, "no valid hidden_size"),
        ("config.json", {"hidden_size": 64}, "not config.json's"),
        ("config.json", {"num_hidden_layers": 1}, "the weights have 2 layers"),
        ("config.json", {"num_experts_per_tok": 6}, "more experts a token"),
        ("config.json", {"num_key_value_heads": 3}, "do not divide"),
        ("config.json", {"num_attention_heads": 32}, "no even head size"),
        ("config.json", {"rope_parameters": {"rope_theta": "1e4"}}, "no valid rope_theta"),
        ("config.json", {"rope_parameters": "default"}, "no valid rope_parameters"),
        ("config.json", {"logits_scaling": float("nan")}, "no valid logits_scaling"),
        ("config.json", {"vocab_size": 2**50}, "no valid vocab_size"),
        ("config.json", {"rope_scaling": {"type": "linear", "factor": 4}}, "rope_type 'linear'"),
        ("config.json", {"rope_scaling": "linear"}, "no valid rope_scaling"),
        ("config.json", {"head_dim": 16}, "q_proj.weight is (32, 32), not config.json's (64, 32)"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"sliding_window": 3}, "sliding_window 3"),
        ("config.json", {"attention_chunk_size": 3}, "attention_chunk_size 3"),
        ("config.json", {"layer_types": ["full_attention", "mamba"]}, "layer_types 'mamba'"),
        ("config.json", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("config.json", {"transformers_weights": "new.safetensors"}, "transformers_weights"),
        ("config.json", {"tie_word_embeddings": "false"}, "no valid tie_word_embeddings"),
        ("config.json", {"attention_multiplier": None}, "no valid attention_multiplier"),
        ("config.json", {"num_hidden_layers": 3}, "has model.layers.2."),
        ("config.json", {"num_hidden_layers": 2**50}, "no valid num_hidden_layers"),
        ("adapter_config.json", b"{}", "has an adapter"),
        (INDEX, b'{"weight_map": {"lm_head.weight": "gone"}}', "No such file"),
        (INDEX, b"[]", "damaged"),
        (INDEX, b"{}", "no valid weight_map"),
        (INDEX, b'{"weight_map": {"lm_head.weight": "a\\n\\u0000"}}', "damaged"),
        pytest.param("config.json", b"[" * 200_000, "damaged", id="nested"),
        ("config.json", b"\xff\x00\x81", "damaged"),
        ("config.json", b'{\n"a": 1,,', "line 2"),
        ("config.json", None, "no readable config.json"),
        (SHARD, b"cut", "damaged"),
        (SHARD, b"", "damaged"),
        (SHARD, b"version https://git-lfs.github.com/spec/v1", "damaged"),
        (SHARD, header({"a": {"dtype": "F32", "shape": [9], "data_offsets": [0, 36]}}), "damaged"),
        (SHARD, header({"a": 5}), "damaged"),
        (SHARD, None, "fetch them all again"),
    ],
)
def test_bad_checkpoint(folder, name, change, advice):
    change_file(folder / name, change)
    assert_not_loaded(folder, advice)


@pytest.mark.parametrize("change", [{"normalizer": PANICKING}, {"model": NO_UNKNOWN_WORD}, None])
def test_bad_tokenizer(folder, change):
    change_file(folder / "tokenizer.json", change)
    cause = "tokenizer.json is missing or damaged"
    assert_refused(cause, lambda: models.load_tokenizer(folder).encode("the cat"))


def test_a_tokenizer_with_more_tokens_than_the_model(folder, capsys):
    change_file(folder / "config.json", {"vocab_size": 3})
    (folder / "text").write_text("the cat sat")
    assert main(["--model", str(folder), "--text", str(folder / "text")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "tokens that the model lacks" in line


def test_a_file_that_is_cut_after_it_was_matched(folder, monkeypatch):
    monkeypatch.setattr(memory, "require_room", lambda *_: (folder / SHARD).write_bytes(b""))
    assert_not_loaded(folder, f"{SHARD} is missing or damaged")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite(folder, tensors, dtype, value):
    matrix = tensors[f"{QUERY}.weight"] = tensors[f"{QUERY}.weight"].astype(dtype)
    matrix[3, 5] = value
    assert_not_loaded(save(folder, tensors), f"{QUERY}.weight holds NaN or infinity")


FP8 = {"weight": np.ones((32, 32), jnp.float8_e4m3fn), "weight_scale": np.ones((), "f4")}


@pytest.mark.parametrize(
    ("module", "settings", "cause"),
    [
        (FP8, {}, "config.json has no quantization_config"),
        (
            FP8 | {"pre_quant_scale": np.ones(32, "f4")},
            quantized(quant_method="fp8"),
            "pre_quant_scale",
        ),
        (FP8 | {"bias": np.ones(32, "f4")}, quantized(quant_method="fp8"), "a nonzero bias"),
        (FP8 | {"weight": FP8["weight"][:8]}, quantized(quant_method="fp8"), "is (8, 32), not"),
        (FP8 | {"weight": np.ones((32, 32), bool)}, quantized(quant_method="fp8"), "is BOOL"),
        ({"weight": FP8["weight"]}, quantized(quant_method="fp8"), "weight_scale"),
    ],
)
def test_a_bad_quantized_module(folder, tensors, module, settings, cause):
    del tensors[f"{QUERY}.weight"]
    save(folder, tensors | {f"{QUERY}.{x}": y for x, y in module.items()}, **settings)
    assert_not_loaded(folder, cause)
    assert_not_loaded(folder, QUERY)


def test_json_with_a_byte_order_mark_and_crlf(folder, tensors):
    want = models.load(save(folder, tensors, eos_token_id=3))
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    files = {"config.json": CONFIG, "generation_config.json": {"eos_token_id": 3}, INDEX: index}
    for name, entries in files.items():
        (folder / name).write_text(json.dumps(entries, indent=2), "utf-8-sig", newline="\r\n")
    jax.tree.map(np.testing.assert_array_equal, models.load(folder), want)


def test_nothing_in_a_folder_is_executed(folder, tensors, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert models.load(save(folder, tensors, **code)).config.experts == 5
    assert_not_loaded(save(folder, tensors, model_type="own", **code), "model_type 'own'")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("indexed", "stale"),
    [(True, "model-00003-of-00003"), (True, "model"), (True, "model_old"), (False, "model_old")],
)
def test_a_leftover_file_is_ignored(folder, tensors, indexed, stale):
    if indexed:
        shards = {x: path.name for path in folder.glob("*.safetensors") for x in load_file(path)}
        (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    save_file({"model.norm.weight": np.zeros(32, "f4")}, folder / f"{stale}.safetensors")
    model = models.load(folder)
    np.testing.assert_array_equal(model.norm, np.float32(tensors["model.norm.weight"]))


def test_an_index_of_removed_shards_is_ignored(folder, tensors):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "removed")}))
    save_file(tensors | {"model.norm.weight": np.zeros(32, "f4")}, folder / "model.safetensors")
    assert not models.load(folder).norm.any()


def test_two_sets_of_shards_with_no_index(folder, tensors):
    save_file(tensors, folder / "model-00001-of-00001.safetensors")
    assert_not_loaded(folder, "remove the old one")


@pytest.mark.parametrize(
    ("settings", "theta"),
    [
        ({"rope_theta": 7}, 50),
        ({"rope_theta": 7, "rope_scaling": None}, 50),
        ({"rope_theta": 7, "rope_scaling": {"rope_type": "default"}}, 7),
        ({"rope_scaling": {"rope_type": "default"}}, 10_000),
        ({"rope_theta": 10**10, "rope_parameters": None}, 1e10),
        ({"rope_parameters": {"rope_theta": 7, "logits_scaling": 9}}, 7),
        ({"head_dim": 8, "sliding_window": None, "layer_types": ["full_attention"] * 2}, 50),
    ],
)
def test_rope_settings_have_the_precedence_of_transformers(folder, tensors, settings, theta):
    config = checkpoint.find(str(save(folder, tensors, **settings))).config
    np.testing.assert_allclose(config.rotary.frequencies, theta ** -(np.arange(4) / 4), 1e-6)
    assert config.logits_divisor == 2


def test_a_stored_head_counts_although_it_is_tied(folder, tensors):
    model = models.load(save(folder, tensors, tie_word_embeddings=True))
    np.testing.assert_array_equal(head_of(model), tensors[HEAD])
    np.testing.assert_array_equal(model.embedding, tensors[EMBEDDING])


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_matrix_is_held_once_under_either_name(folder, tensors, names):
    matrix, _ = tensors.pop(EMBEDDING), tensors.pop(HEAD)
    model = models.load(
        save(folder, tensors | dict.fromkeys(names, matrix), tie_word_embeddings=True)
    )
    assert model.embedding is None
    np.testing.assert_array_equal(head_of(model), matrix)


def test_an_untied_head_that_is_absent(folder, tensors):
    del tensors[HEAD]
    assert_not_loaded(save(folder, tensors), "tie_word_embeddings")


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.shared_mlp.input_linear.weight",
        "model.layers.1.block_sparse_moe.router.layer.bias",
    ],
)
def test_a_tensor_that_nothing_reads(folder, tensors, name, indexed):
    if indexed:
        listed = dict.fromkeys(tensors, "model.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": listed}))
    save(folder, tensors | {name: np.ones(32, "f4")})
    assert_not_loaded(folder, f"has {name}, which")


def test_a_router_under_both_of_its_names(folder, tensors):
    router = "model.layers.1.block_sparse_moe.router"
    save(folder, tensors | {f"{router}.weight": tensors[f"{router}.layer.weight"]})
    assert_not_loaded(folder, f"has {router}.layer.weight, which")


def test_other_names_and_a_buffer_that_transformers_takes_too(folder, tensors):
    want = models.load(folder)
    for at in ("model.layers.0.block_sparse_moe", "model.layers.1.block_sparse_moe"):
        tensors[f"{at}.router.weight"] = tensors.pop(f"{at}.router.layer.weight")
        tensors[f"{at}.experts.gate_up_proj"] = tensors.pop(f"{at}.input_linear.weight")
        tensors[f"{at}.experts.down_proj"] = tensors.pop(f"{at}.output_linear.weight")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, "f4")
    jax.tree.map(np.testing.assert_array_equal, models.load(save(folder, tensors)), want)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pytorch_model.bin", "weights in pytorch_model.bin"),
        ("pytorch_model-00001-of-00002.bin", "save_pretrained"),
        ("training_args.bin", "has no weights"),
    ],
)
def test_a_folder_without_safetensors(folder, name, advice):
    for path in folder.glob("*.safetensors"):
        path.replace(folder / name)
    assert_not_loaded(folder, advice)


@pytest.mark.parametrize(("stored", "want"), [({"eos_token_id": [3, 4]}, {3, 4}), ({}, set())])
def test_the_generation_config_has_the_end_tokens(folder, tensors, stored, want):
    assert models.load(save(folder, tensors, eos_token_id=2)).config.end_tokens == {2}
    harmless = {"do_sample": True, "top_k": 5, "repetition_penalty": 1.0, "suppress_tokens": None}
    (folder / "generation_config.json").write_text(json.dumps(stored | harmless))
    assert models.load(folder).config.end_tokens == want


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "rule", [{"repetition_penalty": 1.1}, {"forced_eos_token_id": 0}, {"eos_token_id": "3"}]
)
def test_a_rule_of_decoding_stops_generation_only(folder, name, rule):
    (folder / name).write_text(json.dumps(CONFIG | rule))
    assert_refused(*rule, models.generate, models.load(folder), [[3]], new_tokens=1)


def test_a_damaged_generation_config_stops_generation_only(folder):
    (folder / "generation_config.json").write_text("{")
    assert_refused("damaged", models.generate, models.load(folder), [[3]], new_tokens=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("name_or_folder", None),
        ("name_or_folder", ""),
        ("name_or_folder", b"model"),
        ("weights", "int4"),
        ("weights", True),
        ("dtype", "int8"),
        ("dtype", np.float64),
        ("dtype", None),
        ("revision", 3),
    ],
)
def test_a_bad_argument(folder, name, value):
    with pytest.raises(jaxaclnn.AclnnError, match=f"^{name}: got"):
        models.load(**{"name_or_folder": folder} | {name: value})


def test_what_is_no_folder_and_a_revision_of_a_folder(folder):
    assert_not_loaded(folder / "absent", "absent is not a folder")
    assert_not_loaded(folder / "config.json", "config.json is not a folder")
    assert_refused("has no revisions", models.load, folder, revision="main")


@pytest.mark.parametrize("dtype", ["bfloat16", jnp.float16, np.dtype("f4")])
def test_matrices_are_no_wider_than_the_activations_but_for_the_router(folder, tensors, dtype):
    wide = {name: x.astype("f4") for name, x in tensors.items()}
    model = models.load(save(folder, wide), dtype=dtype)
    ((stack,),) = model.loops
    narrow = jax.tree.leaves((model.embedding, model.head, stack.qkv, stack.out, stack.experts))
    assert {x.dtype for x in narrow} == {model.dtype} == {np.dtype(dtype)}
    assert stack.router.matrices[0].dtype == stack.mlp_norm.dtype == np.float32


def test_a_vocabulary_of_several_strips(folder, tensors, rng):
    table, head = rng.standard_normal((2, 1100, 32), "f4")
    save(folder, tensors | {EMBEDDING: table, HEAD: head}, vocab_size=1100)
    model = models.load(folder)
    assert_same_bits((model.embedding, head_of(model)), (table, head))
    padded = np.pad(head, ((0, 52), (0, 0))).T[None]
    rounded = models.load(folder, weights="w4a16").head.matrices[0]
    assert_same_bits(rounded, matrices.in_int8(padded))


def test_a_projection_of_several_strips(folder, tensors, rng):
    heads = {"q": CONFIG["num_attention_heads"]}
    heads |= dict.fromkeys("kv", CONFIG["num_key_value_heads"])
    shapes = {x: (n * 150, 32) for x, n in heads.items()} | {"o": (32, heads["q"] * 150)}
    wide = {
        f"model.layers.{layer}.self_attn.{x}_proj.weight": rng.standard_normal(shape, "f4")
        for layer in range(2)
        for x, shape in shapes.items()
    }
    save(folder, tensors | wide, head_dim=150)
    floats, rounded = (
        models.load(folder, weights=x).loops[0][0].qkv.matrices[0] for x in (None, "w4a16")
    )
    assert floats.shape[-1] > 2 * STRIP and floats.shape[-1] % STRIP
    assert_same_bits(rounded, jax.vmap(matrices.in_int8)(floats))


@pytest.mark.parametrize("weights", [None, "w4a16"])
def test_the_room_asked_for_is_near_the_models_size(folder, weights, monkeypatch):
    asked = []
    monkeypatch.setattr(memory, "require_room", lambda needed, *_: asked.append(needed))
    model = loading.read(checkpoint.find(str(folder)), weights)
    assert 0.65 < asked[0] / sum(x.nbytes for x in jax.tree.leaves(model)) <= 1


@pytest.mark.parametrize(
    ("kinds", "want"),
    [
        ("a", [[[0]]]),
        ("aaa", [[[0, 1, 2]]]),
        ("ab", [[[0]], [[1]]]),
        ("abbb", [[[0]], [[1, 2, 3]]]),
        ("abab", [[[0, 2], [1, 3]]]),
        ("ababa", [[[0, 2], [1, 3]], [[4]]]),
        ("aabaab", [[[0, 3], [1, 4], [2, 5]]]),
        ("aaabb", [[[0, 1, 2]], [[3, 4]]]),
        ("cabab", [[[0]], [[1, 3], [2, 4]]]),
    ],
)
def test_loops(kinds, want):
    assert [list(map(list, loop)) for loop in stacks.loops(kinds)] == want


@pytest.mark.parametrize(("width", "held_as"), [(8, jaxaclnn.Int4Weights), (12, jax.Array)])
def test_heads_stay_packed_unless_they_share_words(width, held_as, rng):
    matrix = matrices.in_int4(rng.standard_normal((1, 6, 2 * width), "f4"))
    got = matrices.by_head(matrix, 2)
    assert isinstance(got, held_as)
    got = got if held_as is jax.Array else got.dequantize()
    np.testing.assert_array_equal(np.concatenate(got, 1), matrix.dequantize()[0])


def test_pieces_may_lack_offsets_but_not_differ_in_format():
    ones = np.ones((1, 2, 2), "f4")
    plain, shifted = (jaxaclnn.Int8Weights(ones.astype("i1"), ones, x) for x in (None, ones))
    whole = stacks.concatenated(zip("abc", (plain, shifted, plain), strict=True), 3)
    assert whole.offset[:, 0, 0].tolist() == [0, 1, 0]
    for other in (ones, jaxaclnn.Int8Weights(plain.values, ones[:, :1])):
        assert_refused("b has another format", stacks.concatenated, [("a", plain), ("b", other)], 2)
