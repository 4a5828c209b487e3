"""The demo with prompts, against a NumPy model that reads the whole text for each token."""

import io
import json
import os
import sys

import pytest

from jaxaclnn.demo import complete, text
from jaxaclnn.demo.__main__ import main
from jaxaclnn.models.generation import Request
from tests.demo.test_command import assert_one_line, command
from tests.models.conftest import CONFIG, WORDS

pytestmark = pytest.mark.extended

PROMPTS = ["the cat sat on a mat . a café and a cat and a mat and the", "cat", "on the", "a mat ."]


def arguments(folder, *more, prompts=PROMPTS):
    return ["--model", str(folder), *(x for one in prompts for x in ("--prompt", one)), *more]


@pytest.fixture
def completions(folder, capsys):
    def run(*more, **options):
        assert main(arguments(folder, "--json", *more, **options)) == 0
        results = json.loads(capsys.readouterr().out)
        assert results["tokens_per_second"]["prefill"] > 0
        return [one["tokens"] for one in results["completions"]]

    return run


@pytest.fixture
def greedy(float64_logits):
    def run(prompt, count):
        ids = [WORDS.index(word) for word in prompt.split()]
        for _ in range(count):
            ids.append(int(float64_logits(ids)[-1].argmax()))
        return ids[-count:]

    return run


def test_greedy_tokens_are_those_of_float64(completions, greedy):
    want = [greedy(prompt, 12) for prompt in PROMPTS]
    assert len({token for tokens in want for token in tokens}) > 3
    assert completions("--weights", "float32", "--new-tokens", "12") == want


@pytest.mark.parametrize("weights", ["w4a8", "float32"])
def test_split_gives_one_devices_tokens(completions, weights):
    options = "--weights", weights, "--new-tokens", "8"
    assert completions(*options, "--split") == completions(*options)


def test_the_end_token_is_in_the_tokens_and_not_in_the_text(folder, greedy, capsys):
    (end,) = greedy("cat", 1)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": end}))
    options = "--weights", "float32", "--new-tokens", "5", "--json"
    assert main(arguments(folder, *options, prompts=["cat"])) == 0
    assert json.loads(capsys.readouterr().out)["completions"] == [{"tokens": [end], "text": ""}]


def test_a_chat_shows_only_the_answer(folder, greedy, capsys):
    (folder / "chat_template.jinja").write_text("the {{ messages[0].content }} sat")
    options = "--weights", "float32", "--chat", "--new-tokens", "5"
    assert main(arguments(folder, *options, prompts=["cat"])) == 0
    assert capsys.readouterr().out.split() == [WORDS[i] for i in greedy("the cat sat", 5)]


def test_sampling_depends_on_the_seed_and_not_on_the_batch(completions):
    options = "--temperature", "1", "--new-tokens", "12", "--seed"
    first = completions(*options, "1")
    assert completions(*options, "1", prompts=PROMPTS[:1]) == first[:1]
    assert completions(*options, "2") != first


def test_the_text_follows_each_prompt(folder, greedy, capsys):
    assert main(arguments(folder, "--weights", "float32", "--new-tokens", "5")) == 0
    want = [" ".join([one, *(WORDS[i] for i in greedy(one, 5))]) for one in PROMPTS]
    out, err = capsys.readouterr()
    assert out == "\n\n".join(want) + "\n" and "decode" in err


def test_a_terminal_that_lacks_a_character(monkeypatch):
    def run(model, steps, options, stream):
        print(*options.prompts, file=stream, flush=True)
        return {"tokens_per_second": {}}

    monkeypatch.setattr(complete, "run", run)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["--prompt", "café"]) == 0 and written.getvalue() == b"caf\\xe9\n"


def test_text_streams_in_whole_characters():
    request = Request(0, [65], 9)
    printer, shown = (
        complete._Printer(["A"], [request], lambda x: text.Bytes().decode(x.tokens)),
        [],
    )
    for token in "éa".encode():
        request.tokens.append(token)
        shown.append(printer.fresh_text())
    assert shown == ["A", "é", "a"]


@pytest.mark.parametrize(
    ("prompt", "advice"),
    [("", "empty"), (" ", "empty"), ("cat " * 60, "context of 64"), ("caf\udce9", "UTF-8")],
    ids=["empty", "blank", "long", "latin1"],
)
def test_a_bad_prompt(folder, prompt, advice, capsys):
    status = main(arguments(folder, "--new-tokens", "5", prompts=["cat", prompt]))
    assert_one_line(status, *capsys.readouterr(), advice)


def test_a_cache_beyond_memory(folder, capsys, monkeypatch):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"max_position_embeddings": 10**6}))
    monkeypatch.setattr(os, "sysconf", lambda name: 1024)
    status, (out, err) = main(arguments(folder, "--new-tokens", "90000")), capsys.readouterr()
    assert_one_line(status, out, err.splitlines(True)[-1], "shorter prompts")


@pytest.mark.parametrize(
    "words",
    [
        ["--split"],
        ["--prompt", "a", "--text", "b"],
        ["--prompt", "a", "--temperature", "nan"],
        ["--tune", "a"],
        ["--model", "a", "--steps", "2"],
        ["--model", "a", "--tune", "b", "--weights", "w4a8"],
    ],
)
def test_options_that_do_not_go_together(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert words[-2 if len(words) > 1 else 0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_the_tiny_model_generates_and_its_default_run_ends_with_a_sample():
    finished = command("--steps", "2", "--prompt", "The", "--new-tokens", "3", "--json")
    (completion,) = json.loads(finished.stdout)["completions"]
    assert completion["text"] == bytes(completion["tokens"]).decode(errors="replace")
    assert len(completion["tokens"]) == 3
    assert command("--steps", "2").stdout.splitlines()[-1].startswith("sample ")
