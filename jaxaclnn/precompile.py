"""`python -m jaxaclnn.precompile` builds the CPU kernels ahead of their first use."""

import argparse
import sys

from jaxaclnn.attention.cpu import backend as attention
from jaxaclnn.moe.cpu import backend as moe
from jaxaclnn.mx.cpu import backend as mx

__all__ = ["load"]

KERNELS = attention.KERNELS, moe.KERNELS, mx.KERNELS


def load() -> dict[str, str | None]:
    """Builds the CPU kernels unless they are cached, and registers them with XLA.

    Returns, for each operator, why this process cannot use them, or None. Tracing a call does all
    this by itself; running an executable that another process compiled does not.
    """
    return {kernels.name: kernels.refusal() for kernels in KERNELS}


def main() -> int:
    argparse.ArgumentParser(prog="python -m jaxaclnn.precompile", description=__doc__).parse_args()
    refusals = load()
    for kernels in KERNELS:
        if reason := refusals[kernels.name]:
            print(f"{kernels.name}: {reason}", file=sys.stderr)
        else:
            print(kernels.loaded().path)
    return int(any(refusals.values()))


if __name__ == "__main__":
    sys.exit(main())
