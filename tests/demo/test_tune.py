"""The demo's tuning, from a text to an adapter that its other jobs apply."""

import json

import jax
import pytest

from jaxaclnn.demo import report, tune
from jaxaclnn.demo.__main__ import main
from tests.demo.test_command import assert_one_line

pytestmark = pytest.mark.extended


def arguments(folder, paragraphs, target):
    (folder / "text").write_text("\n\n".join(paragraphs), "utf-8")
    return ["--model", str(folder), "--text", str(folder / "text"), "--tune", str(target)]


def test_an_adapter_learns_the_text(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tune, "STEP_TOKENS", 48)
    paragraphs = ["the cat sat on a mat . " * count for count in range(1, 7)]
    options = "--steps", "40", "--rank", "4", "--learning-rate", "0.03", "--json"
    with jax.numpy_dtype_promotion("standard"):  # for optax's schedules
        assert main([*arguments(folder, paragraphs, tmp_path / "tuned"), *options]) == 0
    out, err = capsys.readouterr()
    results = json.loads(out)
    assert results["perplexity"]["after"] < 2 < results["perplexity"]["before"]
    assert "tuning: 100%" in err and results["weights"] == "w4a16"
    assert f"{results['perplexity']['after']:.3f} after" in report.tuning(results)

    applied = "--model", str(folder), "--adapter", str(tmp_path / "tuned")
    assert main([*applied, "--prompt", "the", "--new-tokens", "6"]) == 0
    assert capsys.readouterr().out == "the cat sat on a mat .\n"


@pytest.mark.parametrize(
    ("paragraphs", "target", "advice"),
    [
        (["the cat", "the cat"], "new", "add blank lines"),
        (["the cat", "a mat"], ".", "a folder of its own"),
        (["the cat", "a mat"], "config.json/new", "cannot write to"),
    ],
)
def test_what_is_refused_before_any_work(folder, paragraphs, target, advice, capsys):
    status = main(arguments(folder, paragraphs, folder / target))
    assert_one_line(status, *capsys.readouterr(), advice)


def test_a_missing_adapter(folder, capsys):
    status = main(["--model", str(folder), "--adapter", str(folder / "absent")])
    assert_one_line(status, *capsys.readouterr(), "not a folder")
