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

from jaxaclnn.demo import EXAMPLE, STEPS, DemoError

EXTRAS = ("optax", "tqdm", "huggingface_hub", "safetensors", "tokenizers")
_GENERATION = ("prompts", "new_tokens", "weights", "temperature", "seed", "split")


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    generation = {name: x for name in _GENERATION if (x := getattr(options, name)) is not None}
    if generation and not options.prompts:
        parser.error(f"--{next(iter(generation)).replace('_', '-')} needs --prompt")
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack what the model writes
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        absent = [name for name in EXTRAS if importlib.util.find_spec(name) is None]
        if absent:
            raise DemoError(
                f'the demo needs {", ".join(absent)}: run pip install ".[demo]" in the checkout'
            )
        _run(options, generation)
    except DemoError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _run(options: argparse.Namespace, generation: dict[str, Any]) -> None:
    from jaxaclnn.demo import complete, report, run

    try:
        if options.prompts:
            wanted, stream = complete.Options(**generation), None if options.json else sys.stdout
            results = complete.run(options.model, options.steps, wanted, stream)
        else:
            results = run.run(options.model, options.text, options.steps, sample=not options.json)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        shorter = "prompts" if options.prompts else "paragraphs"
        raise DemoError(f"out of memory: use a smaller model, or shorter {shorter}") from None
    if options.json:
        print(json.dumps(results, indent=2))
    elif options.prompts:
        print(report.speeds(results), file=sys.stderr)
    else:
        print(report.table(results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxaclnn.demo",
        description="Train a tiny mixture-of-experts model, or load a pretrained one; quantize it "
        "to W4A8; and score or generate text, also with attention and experts apart.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="load a Granite MoE checkpoint instead of training, such as "
        f"{EXAMPLE} from Hugging Face (2.7 GB)",
    )
    source.add_argument(
        "--steps", type=_positive, default=STEPS, help="training steps (default: %(default)s)"
    )
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        help="score this UTF-8 file, each paragraph by itself (default: held-out Python docs)",
    )
    job.add_argument(
        "--prompt",
        dest="prompts",
        metavar="TEXT",
        action="append",
        help="continue this text instead of scoring; repeat it for several",
    )
    add = parser.add_argument_group("with --prompt").add_argument
    add("--new-tokens", metavar="N", type=_positive, help="the most for each (default: 64)")
    add("--weights", choices=("w4a8", "float32"), help="(default: w4a8)")
    add("--temperature", type=_temperature, help="(default: 0, the likeliest token)")
    add("--seed", type=_seed, help="of the sampling (default: 0)")
    add("--split", action="store_const", const=True, help="put the experts on other devices")
    parser.add_argument("--json", action="store_true", help="print only JSON on stdout")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # the few that `jaxaclnn._interrupts` lets through
        os._exit(130)  # Python can crash in its own exit, while a trial's thread is inside XLA
