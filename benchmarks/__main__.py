"""Runs the benchmarks, each in a process of its own."""

import argparse
import contextlib
import importlib
import subprocess
import sys

import jax

from benchmarks import peers, timing

NAMES = (
    "attention",
    "paged",
    "grouped_matmul",
    "float_experts",
    "formats",
    "threads",
    "division",
    "mx_matmul",
    "exchange",
    "sharding",
    "startup",
    "trials",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "name",
        nargs="?",
        choices=(*NAMES, "training"),
        help="run only this one; training runs only if named",
    )
    parser.add_argument("--peers", help="a Python that has torch; without it torch is left out")
    parser.add_argument("--no-banner", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()

    if options.name is None:
        # Apart, because simulated devices add threads that would slow the other benchmarks.
        for name in NAMES:
            banner = [] if name == NAMES[0] else ["--no-banner"]
            command = [sys.executable, "-m", "benchmarks", name, *banner, *sys.argv[1:]]
            subprocess.run(command, check=True)
        return

    module = importlib.import_module(f"benchmarks.{options.name}")
    if hasattr(module, "DEVICES"):
        jax.config.update("jax_num_cpu_devices", module.DEVICES)
    if not options.no_banner:
        print(timing.machine())
    # torch's peers run on the CPU, so they are no match for an accelerator.
    use_torch = options.peers and jax.default_backend() == "cpu"
    with peers.process("torch", options.peers) if use_torch else contextlib.nullcontext() as ask:
        module.main(ask)


if __name__ == "__main__":
    main()
