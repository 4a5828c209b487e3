"""Compares each back end of this machine with the reference, and prints a report in Markdown."""

import argparse
import sys
import time
from collections.abc import Sequence

import jax

from jaxaclnn.dispatch.backends import INTERPRET
from jaxaclnn.selfcheck import check, timing, trials
from jaxaclnn.selfcheck.cases import Case, cases
from jaxaclnn.selfcheck.races import Race, races


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a result differs, or a back end or a trial fails, and otherwise 0."""
    parser = argparse.ArgumentParser(prog="python -m jaxaclnn.selfcheck", description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="cases and trials that mention TEXT"
    )
    parser.add_argument(
        "--interpret", action="store_true", help="also run the TPU and GPU kernels' interpreters"
    )
    parser.add_argument(
        "--time", action="store_true", help="also time each back end beside JAX's alternative"
    )
    options = parser.parse_args(argv)
    every_race, text = races(jax.default_backend()) if options.time else [], options.only.lower()
    chosen = [case for case in cases() if text in case.name.lower()]
    timed = [race for race in every_race if text in race.name.lower()]
    if not chosen and not timed and not trials.on_record(text):
        names = [case.name for case in cases()] + [race.name for race in every_race]
        parser.error(f"no case holds {options.only!r}: {'; '.join(names)}")

    print("Versions:", ", ".join(f"{name} {x}" for name, x in check.versions().items()))
    print("Devices:", ", ".join(check.devices()), end="\n\n")
    backends = check.backends(options.interpret)
    _header(("back end", 23), ("state", 11))
    for name, reason in backends.items():
        _line(f"{name:23}", f"unavailable: {reason}" if reason else "available  ")

    print("\nErrors are shares of the reference's largest magnitude.\n")
    figures = (("forward", 8), ("backward", 8), ("limit", 8))
    _header(("case", 40), ("back end", 23), *figures, ("result", 8))
    rows = []
    for case in chosen:
        for row in check.compare(case, [name for name, reason in backends.items() if not reason]):
            rows.append(row)
            errors = (row.forward, row.backward, case.tolerance)
            cells = (f"{'-' if x is None else format(x, '.1e'):8}" for x in errors)
            result = f"{row.verdict}: {row.detail}" if row.detail else f"{row.verdict:8}"
            _line(f"{case.name:40}", f"{row.backend:23}", *cells, result)
    agree, failed = sum(x.verdict == "ok" for x in rows), sum(x.failed for x in rows)
    print(f"\n{agree} agree, {len(rows) - agree - failed} refused, {failed} failed")
    failed += _hold_trials(chosen, text)
    if timed:
        real = [name for name, why in backends.items() if not why and not name.endswith(INTERPRET)]
        failed += _time(timed, real)
    return int(failed > 0)


def _hold_trials(chosen: Sequence[Case], text: str) -> int:
    """Returns how many failed, or could not be held."""
    print("\nTrials, which decide whether a kernel is the default. These verdicts now stand.\n")
    _header(("kernel", 48), ("variant", 7), ("result", 8))
    failures = []
    for trial, hold in trials.due(chosen, text):
        print(f"| {trial.kernel:48} | {trial} ", end="", flush=True)  # in case it ends the process
        failure, stands = hold()
        _line(f"{'FAILED' if stands else 'NOT HELD'}: {failure}" if failure else "passed")
        failures.append(failure)
    print(f"\n{failures.count(None)} of {len(failures)} passed")
    return len(failures) - failures.count(None)


def _time(timed: Sequence[Race], backends: Sequence[str]) -> int:
    """Returns how many entrants failed."""
    print("\nMedian times of a call. Speed is over that of JAX's alternative, which comes first.\n")
    _header(("call", 40), ("entrant", 28), ("ms", 9), ("speed", 7), ("result", 8))
    failed, deadline = 0, time.monotonic() + timing.SECONDS
    for race in timed:
        for lap in timing.laps(race, backends, deadline):
            failed += lap.failed
            taken = "-" if lap.seconds is None else f"{lap.seconds * 1e3:.3f}"
            speed = "-" if lap.speedup is None else f"{lap.speedup:.2f}x"
            result = f"{lap.verdict}: {lap.detail}" if lap.detail else f"{lap.verdict:8}"
            _line(f"{race.name:40}", f"{lap.entrant:28}", f"{taken:>9}", f"{speed:>7}", result)
    return failed


def _header(*columns: tuple[str, int]) -> None:
    _line(*(title.ljust(width) for title, width in columns))
    _line(*("-" * width for _, width in columns))


def _line(*cells: str) -> None:
    # Flushed, so that a crash inside a kernel leaves the rows before it.
    print("|", " | ".join(x.replace("\n", " ").replace("|", "/") for x in cells), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())
