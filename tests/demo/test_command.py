"""The demo's command, from arguments to output."""

import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import save_file

from jaxaclnn.demo import report, run, serve, text
from jaxaclnn.demo.__main__ import main

pytestmark = pytest.mark.extended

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
    _, counts = np.unique(text.Bytes().encode("".join(text.python_docs()[1])), return_counts=True)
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
        (b"cat\n\nmat", "nothing to predict"),
        (b"cat " * 65, "add blank lines"),
    ],
)
def test_bad_text(folder, content, advice, capsys):
    if content is not None:
        (folder / "text").write_bytes(content)
    status = main(["--model", str(folder), "--text", str(folder / "text"), "--json"])
    assert_one_line(status, *capsys.readouterr(), advice)


def one_file(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    (folder / "text").write_text("the cat sat")
    return main(["--model", str(folder), "--text", str(folder / "text"), "--json"])


@pytest.mark.parametrize(
    ("dtype", "entry", "advice"),
    [("f4", np.nan, "NaN"), ("f2", np.inf, "NaN"), ("i1", 1, "in I8"), (float8_e4m3fn, 1, "in F8")],
)
def test_bad_tensors(folder, tensors, dtype, entry, advice, capsys):
    tensors["lm_head.weight"] = np.full((11, 32), entry, dtype)
    status, (out, err) = one_file(folder, tensors), capsys.readouterr()
    assert_one_line(status, out, err.splitlines(True)[-1], advice)


def test_finite_weights_whose_results_are_not(folder, tensors, capsys):
    tensors["model.norm.weight"] = np.full(32, 1e30, "f4")
    status, (out, err) = one_file(folder, tensors), capsys.readouterr()
    assert_one_line(status, out, err.splitlines(True)[-1], "not finite")


def test_weights_beyond_memory(folder, tensors, capsys, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    assert_one_line(one_file(folder, tensors), *capsys.readouterr(), "use a smaller")


def test_an_allocation_that_fails(folder, tensors, capsys, monkeypatch):
    monkeypatch.setattr(serve, "scored", lambda *_: jnp.zeros(2**50).block_until_ready())
    status, (out, err) = one_file(folder, tensors), capsys.readouterr()
    assert_one_line(status, out, err.splitlines(True)[-1], "out of memory")


@pytest.mark.parametrize("name", ["./absent", "~no such user/model", "/" + "long" * 99])
def test_a_missing_folder(name, capsys):
    assert_one_line(main(["--model", name]), *capsys.readouterr(), "not a folder")


def test_a_missing_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optax", None)
    assert_one_line(main([]), *capsys.readouterr(), 'pip install ".[demo]"')
