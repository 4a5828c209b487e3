"""Draws the tests that a run has time for. CONTRIBUTING.md describes the samples."""

import collections
import hashlib

# One in so many runs: of the stand-in tests, of a costly test's cases, and of the tests when thin.
STAND_IN_SHARE = 24
COSTLY_SHARE = 3
THIN_SHARE = 6


def stand_in_of(item):
    return next((mark.args[0] for mark in item.iter_markers("stand_in") if mark.args), None)


def is_refused(item):
    return bool(item.get_closest_marker("beyond_ascend")) and stand_in_of(item) == "ascend"


def draw(items, seed, thin):
    """The set of `items` that are in this seed's sample."""

    def lot(name):
        return int(hashlib.sha256(f"{seed} {name}".encode()).hexdigest(), 16)

    cases = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: lot(item.nodeid)):
        cases[item.nodeid.partition("[")[0], repr(_backend(item)), _is_stand_in(item)].append(item)

    drawn = set()
    for (test, _, is_stand_in), group in cases.items():
        if is_stand_in:
            drawn.update(filter(_is_always_sampled, group))
            drawn.update(item for item in group if lot(item.nodeid) % STAND_IN_SHARE == 0)
            if group[0].get_closest_marker("promise"):
                drawn.update([item for item in group if not is_refused(item)][:1])
        elif not thin or lot(test) % THIN_SHARE == 0:  # by test, as its cases share their compiles
            drawn.update(_enough_of(group))
    return drawn


def _backend(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _is_stand_in(item):
    return bool(item.get_closest_marker("stand_in"))


def _is_always_sampled(item):
    kinds = (), (stand_in_of(item),)
    return is_refused(item) or any(mark.args in kinds for mark in item.iter_markers("sampled"))


def _enough_of(cases):
    """Of one test's cases on one back end that is really there."""
    backend = _backend(cases[0])
    if backend == "reference":
        return cases[:1]
    is_kernel = backend == "cpu" or "pallas_" in cases[0].name
    if cases[0].get_closest_marker("costly") and not is_kernel:
        return cases[::COSTLY_SHARE]
    return cases
