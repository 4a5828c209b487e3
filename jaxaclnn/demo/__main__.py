"""The demo's command line."""

import argparse
import contextlib
import importlib.util
import io
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import jax

from jaxaclnn.demo import EXAMPLE, STEPS, TUNING_STEPS

EXTRAS = ("optax", "tqdm", "huggingface_hub", "safetensors", "tokenizers", "jinja2")
_GENERATION = ("prompts", "new_tokens", "weights", "temperature", "seed", "split", "chat")
_TUNING = ("steps", "weights", "rank", "learning_rate")
# An option, and those of which it needs one.
_NEEDS = {
    **dict.fromkeys(("new_tokens", "temperature", "seed", "split"), ("prompts",)),
    **dict.fromkeys(("revision", "adapter", "tune"), ("model",)),
    **dict.fromkeys(("rank", "learning_rate"), ("tune",)),
    **dict.fromkeys(("weights", "dtype"), ("prompts", "tune")),
    "chat": ("prompts",),
}


def main(argv: list[str] | None = None) -> int:
    options = _options(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack what the model writes
        sys.stdout.reconfigure(errors="backslashreplace")
    if absent := [name for name in EXTRAS if importlib.util.find_spec(name) is None]:
        return _failed(
            f'the demo needs {", ".join(absent)}: run pip install ".[demo]" in the checkout'
        )
    from jaxaclnn.models import ModelError

    try:
        _run(options)
    except ModelError as error:
        return _failed(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        shorter = "prompts" if options.prompts else "paragraphs"
        return _failed(f"out of memory: use a smaller model, or shorter {shorter}")
    return 0


def _failed(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1


def _run(options: argparse.Namespace) -> None:
    from jaxaclnn.demo import complete, report, run, tune
    from jaxaclnn.demo.source import Source

    def given(*names: str) -> dict[str, Any]:
        return {name: x for name in names if (x := getattr(options, name)) is not None}

    source, steps = None, options.steps or STEPS
    if options.model is not None:
        source = Source(options.model, **given("revision", "adapter", "dtype"))
    if options.prompts:
        wanted = complete.Options(**given(*_GENERATION))
        results = complete.run(source, steps, wanted, None if options.json else sys.stdout)
    elif source and options.tune:
        results = tune.run(source, options.text, options.tune, tune.Options(**given(*_TUNING)))
    else:
        results = run.run(source, options.text, steps, sample=not options.json)
    if options.json:
        print(json.dumps(results, indent=2))
    elif options.prompts:
        print(report.speeds(results), file=sys.stderr)
    else:
        print(report.tuning(results) if options.tune else report.table(results))


def _options(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(argv)
    given = {name for name, value in vars(options).items() if value is not None}

    def flag(name: str) -> str:
        return "--prompt" if name == "prompts" else f"--{name.replace('_', '-')}"

    for name, needed in (*_NEEDS.items(), ("chat", ("model",)), ("dtype", ("model",))):
        if name in given and given.isdisjoint(needed):
            parser.error(f"{flag(name)} needs {' or '.join(map(flag, needed))}")
    for clashes, message in (
        ({"steps", "model"} <= given and "tune" not in given, "--steps with --model needs --tune"),
        ({"tune", "prompts"} <= given, "--tune does not go with --prompt"),
        ({"rank", "adapter"} <= given, "--rank does not go with --adapter, which has its own"),
        ("tune" in given and options.weights == "w4a8", "--tune needs --weights w4a16 or float32"),
    ):
        if clashes:
            parser.error(message)
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxaclnn.demo",
        description="Score text, generate it or tune an adapter with a published "
        "mixture-of-experts model; without --model, train a tiny one first.",
    )
    add = parser.add_argument
    add(
        "--model",
        metavar="NAME_OR_FOLDER",
        help=f"load this checkpoint instead of training, such as {EXAMPLE} (2.7 GB)",
    )
    add("--revision", help="its branch, tag or commit on Hugging Face")
    add("--adapter", metavar="FOLDER", type=Path, help="apply this adapter, in PEFT's format")
    add("--steps", type=_positive, help=f"of training (default: {STEPS}; tuning: {TUNING_STEPS})")
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        help="score this UTF-8 file or tune on it, each paragraph by itself (default: Python docs)",
    )
    job.add_argument(
        "--prompt",
        dest="prompts",
        metavar="TEXT",
        action="append",
        help="continue this text instead of scoring; repeat it for several",
    )
    add("--tune", metavar="FOLDER", type=Path, help="train an adapter, and save it here")
    add("--json", action="store_true", help="print only JSON on stdout")
    add = parser.add_argument_group("with --prompt or --tune").add_argument
    add(
        "--weights",
        choices=("w4a8", "w4a16", "float32"),
        help="float32 keeps the checkpoint's own (default: that if they are quantized; "
        "otherwise w4a8, or w4a16 for tuning)",
    )
    add("--dtype", choices=("float32", "bfloat16"), help="of the activations (default: float32)")
    add = parser.add_argument_group("with --prompt").add_argument
    add("--new-tokens", metavar="N", type=_positive, help="the most for each (default: 64)")
    add("--chat", action="store_const", const=True, help="apply the model's chat template")
    add("--temperature", type=_at_least_zero, help="(default: 0, the likeliest token)")
    add("--seed", type=_seed, help="of the sampling (default: 0)")
    add("--split", action="store_const", const=True, help="put the experts on other devices")
    add = parser.add_argument_group("with --tune").add_argument
    add("--rank", type=_positive, help="of the adapter (default: 8)")
    add("--learning-rate", metavar="RATE", type=_at_least_zero, help="(default: 0.001)")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _at_least_zero(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # the few that `jaxaclnn._interrupts` lets through
        os._exit(130)  # Python can crash in its own exit, while a trial's thread is inside XLA
