"""Compares each back end of this machine with the reference, and prints a report in Markdown."""

import argparse
import sys
from collections.abc import Sequence

from jaxaclnn.selfcheck import check
from jaxaclnn.selfcheck.cases import cases


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a result differs or a back end fails, and otherwise 0."""
    parser = argparse.ArgumentParser(prog="python -m jaxaclnn.selfcheck", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name holds TEXT")
    parser.add_argument(
        "--interpret", action="store_true", help="also run the TPU and GPU kernels' interpreters"
    )
    options = parser.parse_args(argv)
    chosen = [case for case in cases() if options.only.lower() in case.name.lower()]
    if not chosen:
        parser.error(f"no case holds {options.only!r}: {'; '.join(x.name for x in cases())}")

    print("Versions:", ", ".join(f"{name} {x}" for name, x in check.versions().items()))
    print("Devices:", ", ".join(check.devices()), end="\n\n")
    backends = check.backends(options.interpret)
    _header(("back end", 20), ("state", 11))
    for name, why_not in backends.items():
        _line(f"{name:20}", f"unavailable: {why_not}" if why_not else "available  ")

    print("\nErrors are shares of the reference's largest magnitude.\n")
    figures = (("forward", 8), ("backward", 8), ("limit", 8))
    _header(("case", 40), ("back end", 20), *figures, ("result", 8))
    rows = []
    for case in chosen:
        for row in check.compare(case, [name for name, why_not in backends.items() if not why_not]):
            rows.append(row)
            errors = (row.forward, row.backward, case.tolerance)
            cells = (f"{'-' if x is None else format(x, '.1e'):8}" for x in errors)
            result = f"{row.verdict}: {row.detail}" if row.detail else f"{row.verdict:8}"
            _line(f"{case.name:40}", f"{row.backend:20}", *cells, result)
    agree, failed = sum(x.verdict == "ok" for x in rows), sum(x.failed for x in rows)
    print(f"\n{agree} agree, {len(rows) - agree - failed} refused, {failed} failed")
    return int(failed > 0)


def _header(*columns: tuple[str, int]) -> None:
    _line(*(title.ljust(width) for title, width in columns))
    _line(*("-" * width for _, width in columns))


def _line(*cells: str) -> None:
    # Flushed, so that a crash inside a kernel leaves the rows before it.
    print("|", " | ".join(x.replace("\n", " ").replace("|", "/") for x in cells), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())
