"""The demo's command, from arguments to output."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import load_file, save_file

from jaxaclnn.demo import checkpoint, report, run, serve, text
from jaxaclnn.demo.__main__ import main

pytestmark = pytest.mark.extended

SENTENCES = [
    "the cat sat on a mat .",
    "cat",
    "a café and\na cat and a mat and the café .",
    "on the mat",
]
INDEX = "model.safetensors.index.json"
NO_UNKNOWN_WORD = {"type": "WordLevel", "vocab": {"cat": 0}, "unk_token": "?"}


def command(*arguments, **environment):
    line = [sys.executable, "-m", "jaxaclnn.demo", *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


def test_training_run():
    finished = command("--steps", "80", "--json", HF_HUB_OFFLINE="1")
    assert finished.returncode == 0, finished.stderr
    results = json.loads(finished.stdout)
    assert "training: 100%" in finished.stderr
    _, counts = np.unique(text.byte_tokens("".join(text.python_docs()[1])), return_counts=True)
    best_without_context = -(counts * np.log(counts / counts.sum())).sum() / counts.sum()
    assert results["loss"]["after"] < best_without_context < results["loss"]["before"]
    assert 0 < abs(results["perplexity"]["w4a8"] / results["perplexity"]["float32"] - 1) < 0.05
    assert results["split"]["max_loss_difference"] < 1e-5
    assert results["split"]["attention_devices"] == results["split"]["expert_devices"] == 2
    four = {
        "varlen_attention",
        "grouped_matmul_finalize_routing",
        "mx_matmul_add",
        "ffn_to_attention",
    }
    assert four <= set(results["backends"])
    assert f"{results['loss']['after']:.3f} after" in report.table(results)


def test_a_checkpoint_scores_text_as_float64_does(folder, float64_losses, capsys, monkeypatch):
    monkeypatch.setattr(run, "BATCH_TOKENS", 8)  # so that there are several batches
    (folder / "text").write_bytes("\r\n\r\n".join(SENTENCES).encode("utf-8-sig"))
    assert main(["--model", str(folder), "--text", str(folder / "text"), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    want = np.concatenate([float64_losses(sentence) for sentence in SENTENCES])
    assert results["predicted_tokens"] == len(want)
    assert results["perplexity"]["float32"] == pytest.approx(np.exp(want.mean()), rel=1e-5)
    assert results["perplexity"]["w4a8"] == pytest.approx(np.exp(want.mean()), rel=0.05)
    assert results["split"]["max_loss_difference"] < 1e-5


def assert_one_line(status, out, err, advice):
    assert status == 1 and out == ""
    assert err.startswith("error: ") and err.count("\n") == 1 and advice in err


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (None, "give --text a text file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        ("café".encode("latin-1"), "save it as UTF-8"),
        ("cat".encode("utf-16-le"), "save it as UTF-8"),
        (b"cat\n\nmat", "nothing to predict"),
        (b"cat " * 65, "add blank lines"),
    ],
)
def test_bad_text(folder, content, advice, capsys):
    if content is not None:
        (folder / "text").write_bytes(content)
    status = main(["--model", str(folder), "--text", str(folder / "text"), "--json"])
    assert_one_line(status, *capsys.readouterr(), advice)


@pytest.mark.parametrize(
    ("name", "change", "advice"),
    [
        ("config.json", {"model_type": "llama"}, "model_type 'llama'"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("config.json", {"hidden_size": None}, "no valid hidden_size"),
        ("config.json", {"hidden_size": 64}, "not config.json's"),
        ("config.json", {"vocab_size": 3}, "tokens that the model lacks"),
        ("config.json", {"num_hidden_layers": 1}, "the weights have 2 layers"),
        ("config.json", {"num_experts_per_tok": 6}, "more experts a token"),
        ("config.json", {"num_key_value_heads": 3}, "do not divide"),
        ("config.json", {"num_attention_heads": 32}, "no even head size"),
        ("config.json", {"rope_parameters": {"rope_theta": "1e4"}}, "no valid rope_theta"),
        ("config.json", {"rope_parameters": "default"}, "no valid rope_parameters"),
        ("config.json", {"logits_scaling": float("nan")}, "no valid logits_scaling"),
        ("config.json", {"vocab_size": 2**50}, "not config.json's"),
        (INDEX, b"[]", "damaged"),
        ("tokenizer.json", {"model": NO_UNKNOWN_WORD}, "tokenizer.json"),
        ("config.json", b"{", "no readable config.json"),
        ("config.json", None, "no readable config.json"),
        ("tokenizer.json", None, "missing or damaged"),
        ("model-00001-of-00002.safetensors", b"cut", "damaged"),
        ("model-00001-of-00002.safetensors", None, "fetch them all again"),
    ],
)
def test_bad_checkpoint(folder, name, change, advice, capsys):
    path = folder / name
    if change is None:
        path.unlink()
    elif isinstance(change, bytes):
        path.write_bytes(change)
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    (folder / "text").write_text("the cat sat")
    status = main(["--model", str(folder), "--text", str(folder / "text")])
    assert_one_line(status, *capsys.readouterr(), advice)


def one_file(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    (folder / "text").write_text("the cat sat")
    return main(["--model", str(folder), "--text", str(folder / "text"), "--json"])


@pytest.mark.parametrize(
    ("dtype", "entry", "advice"),
    [("f4", np.nan, "NaN"), ("f2", np.inf, "NaN"), ("i1", 1, "is I8"), (float8_e4m3fn, 1, "is F8")],
)
def test_bad_tensors(folder, tensors, dtype, entry, advice, capsys):
    tensors["lm_head.weight"] = np.full((11, 32), entry, dtype)
    assert_one_line(one_file(folder, tensors), *capsys.readouterr(), advice)


def test_finite_weights_whose_results_are_not(folder, tensors, capsys):
    tensors["model.norm.weight"] = np.full(32, 1e30, "f4")
    status, (out, err) = one_file(folder, tensors), capsys.readouterr()
    assert_one_line(status, out, err.splitlines(True)[-1], "not finite")


def test_weights_beyond_memory(folder, tensors, capsys, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    assert_one_line(one_file(folder, tensors), *capsys.readouterr(), "a smaller model")


def test_an_allocation_that_fails(folder, tensors, capsys, monkeypatch):
    monkeypatch.setattr(serve, "on_one_device", lambda *_: jnp.zeros(2**50).block_until_ready())
    status, (out, err) = one_file(folder, tensors), capsys.readouterr()
    assert_one_line(status, out, err.splitlines(True)[-1], "out of memory")


@pytest.mark.parametrize(
    ("indexed", "stale"),
    [(True, "model-00003-of-00003"), (True, "model"), (True, "model_old"), (False, "model_old")],
)
def test_a_leftover_file_is_ignored(folder, tensors, indexed, stale):
    if indexed:
        shards = {x: path.name for path in folder.glob("*.safetensors") for x in load_file(path)}
        (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    save_file({"model.norm.weight": np.zeros(32, "f4")}, folder / f"{stale}.safetensors")
    params = checkpoint.load(checkpoint.find(str(folder)))
    np.testing.assert_array_equal(params.norm, np.float32(tensors["model.norm.weight"]))


def test_an_index_of_removed_shards_is_ignored(folder, tensors):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "removed")}))
    save_file(tensors | {"model.norm.weight": np.zeros(32, "f4")}, folder / "model.safetensors")
    assert not checkpoint.load(checkpoint.find(str(folder))).norm.any()


def test_two_sets_of_shards_with_no_index(folder, tensors, capsys):
    save_file(tensors, folder / "model-00001-of-00001.safetensors")
    (folder / "text").write_text("the cat sat")
    status = main(["--model", str(folder), "--text", str(folder / "text")])
    assert_one_line(status, *capsys.readouterr(), "remove the old one")


def test_a_missing_folder(tmp_path, capsys):
    assert_one_line(main(["--model", str(tmp_path / "no")]), *capsys.readouterr(), "not a folder")


def test_a_missing_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optax", None)
    assert_one_line(main([]), *capsys.readouterr(), 'pip install ".[demo]"')


def from_hub(port, home):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
    finished = command("--model", "nobody/nothing", HF_HUB_DISABLE_TELEMETRY="1", **hub)
    return finished.returncode, finished.stdout, finished.stderr


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        assert_one_line(*from_hub(refusing.getsockname()[1], tmp_path), "a local folder")


def test_a_model_that_the_hub_lacks(tmp_path):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outcome = from_hub(server.server_port, tmp_path)
        server.shutdown()
    assert_one_line(*outcome, "no public model")
