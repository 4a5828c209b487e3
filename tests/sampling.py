"""Draws the tests that a run has time for. CONTRIBUTING.md describes the samples."""

import collections
import hashlib

# One in so many runs: of the slow stand-ins' cases, of a costly test's, and of the tests when thin.
STAND_IN_SHARE = 24
COSTLY_SHARE = 3
THIN_SHARE = 6
SLOW_STAND_INS = ("interpreter", "compiler")


def stand_in_of(item):
    mark = item.get_closest_marker("stand_in")
    return mark and mark.args[0]


def draw(items, seed, thin):
    """The set of `items` that are in this seed's sample."""

    def lot(name):
        return int(hashlib.sha256(f"{seed} {name}".encode()).hexdigest(), 16)

    groups = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: lot(item.nodeid)):
        groups[item.nodeid.partition("[")[0], repr(_backend(item)), stand_in_of(item)].append(item)

    drawn = set()
    for (test, _, stand_in), cases in groups.items():
        if stand_in in SLOW_STAND_INS:
            drawn.update(x for x in cases if lot(x.nodeid) % STAND_IN_SHARE == 0)
            drawn.update(_marked_as_sampled(cases))
        elif not thin or lot(test) % THIN_SHARE == 0:  # by test, as its cases share their compiles
            drawn.update(_enough_of(cases))
    return drawn


def _backend(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _marked_as_sampled(cases):
    """The cases that have the marker themselves, or else one if their test has it."""
    own = [x for x in cases if hasattr(x, "callspec") and "sampled" in _names(x.callspec.marks)]
    return own or [x for x in cases[:1] if x.get_closest_marker("sampled")]


def _names(marks):
    return [mark.name for mark in marks]


def _enough_of(cases):
    """Of one test's cases on one back end."""
    backend = _backend(cases[0])
    if backend == "reference":
        return cases[:1]
    is_kernel = backend == "cpu" or "pallas_" in cases[0].name
    if cases[0].get_closest_marker("costly") and not is_kernel:
        return cases[::COSTLY_SHARE]
    return cases
