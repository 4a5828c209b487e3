"""The demo's command line."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

from jaxaclnn.demo import STEPS, DemoError

EXTRAS = ("optax", "tqdm", "huggingface_hub", "safetensors", "tokenizers")


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        absent = [name for name in EXTRAS if importlib.util.find_spec(name) is None]
        if absent:
            raise DemoError(
                f'the demo needs {", ".join(absent)}: run pip install ".[demo]" in the checkout'
            )
        from jaxaclnn.demo import report, run

        results = run.run(options.model, options.text, options.steps)
    except DemoError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(results, indent=2) if options.json else report.table(results))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxaclnn.demo",
        description="Train a tiny mixture-of-experts model, or load a pretrained one; quantize its "
        "experts to W4A8; and serve text with attention and experts on different devices.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="load a Granite MoE checkpoint instead of training, such as "
        "ibm-granite/granite-3.1-1b-a400m-instruct from Hugging Face (2.7 GB)",
    )
    source.add_argument(
        "--steps", type=_positive, default=STEPS, help="training steps (default: %(default)s)"
    )
    parser.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        help="score this UTF-8 file, each paragraph by itself (default: held-out Python docs)",
    )
    parser.add_argument("--json", action="store_true", help="print only JSON on stdout")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
