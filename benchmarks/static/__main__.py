"""Compiles our kernels and JAX's own, and compares what the compilers made of them."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("*_[tg]pu.py"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.static", description=__doc__)
    choices = ["gpu", "tpu", *NAMES]
    parser.add_argument("name", choices=choices, help="all for one platform, or a single one")
    chosen = parser.parse_args().name
    if chosen in NAMES:
        importlib.import_module(f"benchmarks.static.{chosen}").main()
        return
    for name in NAMES:  # apart, because each compiler reads its dump settings once
        if name.endswith(chosen):
            subprocess.run([sys.executable, "-m", "benchmarks.static", name], check=True)


if __name__ == "__main__":
    main()
