"""The demo's command, from arguments to output."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

from jaxaclnn.demo import report, run, text
from jaxaclnn.demo.__main__ import main

SENTENCES = [
    "the cat sat on a mat .",
    "cat",
    "a café and\na cat and a mat and the café .",
    "on the mat",
]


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
