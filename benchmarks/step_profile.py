"""Where the time of a decoding step goes: each kernel, XLA's own operations, and the host."""

import argparse
import collections
import dataclasses
import itertools
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax

from benchmarks import timing
from jaxaclnn import models
from jaxaclnn.demo import EXAMPLE, text
from jaxaclnn.models import generation

STEPS = 40
_KERNEL = re.compile(
    r'%(\S+) = .*custom_call_target="jaxaclnn_cpu_(\w+)_\w+", '
    r'operand_layout_constraints=\{(\w+\[[\d,]*\])\S* (\w+\[[\d,]*\]).*words = "(\w+)'
)


class Event(NamedTuple):
    """An operation of the compiled step, in nanoseconds."""

    start: float
    stop: float
    name: str


def endless(name: str) -> models.Model:
    """The model in W4A8, with no end token."""
    model = models.load(name, weights="w4a8")
    config = dataclasses.replace(model.config, end_tokens=frozenset())
    return dataclasses.replace(model, config=config)


def decoding_steps(
    model: models.Model, prompts: list[list[int]], new_tokens: int
) -> Iterator[generation.Progress]:
    """Those after the prompts, which have been read."""
    requests = generation.requests(model.config, prompts, new_tokens)
    steps = generation.steps(model, requests)
    while not all(request.tokens for request in requests):
        next(steps)
    return steps


def _parts(run: list[Event], following: list[Event], kernels: dict[str, str]) -> dict[str, float]:
    """The nanoseconds of each part of one step, from its start to that of the next."""
    start, stop = min(x.start for x in run), max(x.stop for x in run)
    parts: dict[str, float] = collections.defaultdict(float)
    for event in run:
        if event.name in kernels:
            parts[kernels[event.name]] += event.stop - event.start
    parts["XLA's own operations"] = stop - start - sum(parts.values())
    parts["between steps"] = min(x.start for x in following) - stop
    return parts


def shares(runs: list[list[Event]], kernels: dict[str, str]) -> dict[str, float]:
    """The median seconds of each part of a step."""
    steps = [_parts(run, following, kernels) for run, following in itertools.pairwise(runs)]
    return {name: statistics.median(x[name] for x in steps) / 1e9 for name in steps[0]}


def _traced(steps: Iterator[generation.Progress]) -> list[list[Event]]:
    """The operations of each step that ran whole under the profiler."""
    options, runs = jax.profiler.ProfileOptions(), collections.defaultdict(list)
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            collections.deque(itertools.islice(steps, STEPS + 2))
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    for event in (x for plane in planes for line in plane.lines for x in line.events):
        if "hlo_op" in (facts := dict(event.stats)):
            runs[facts["run_id"]].append(Event(event.start_ns, event.end_ns, event.name))
    return sorted(runs.values(), key=min)[1:-1]


def report(model: models.Model, prompts: list[list[int]]) -> None:
    steps = decoding_steps(model, prompts, STEPS + 8)
    with mock.patch.object(generation, "_step", wraps=generation._step) as spy:
        next(steps)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), spy.call_args.args)
    program = generation._step.lower(*shapes).compile().as_text()
    kernels = {
        name: f"{library} {task}: {first}, {second}"
        for name, library, first, second, task in _KERNEL.findall(program)
    }
    seconds = shares(_traced(steps), kernels)
    total = sum(seconds.values())
    timing.heading(f"A step of {len(prompts)} under the profiler: {total * 1e3:.1f} ms")
    for name, own in sorted(seconds.items(), key=lambda item: -item[1]):
        print(f"  {name:<72}{own * 1e3:7.2f} ms {own / total:5.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EXAMPLE)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=512, help="of each prompt")
    options = parser.parse_args()
    tokens = models.load_tokenizer(options.model).encode("\n\n".join(text.python_docs()[0]))
    prompts = [tokens[i * options.tokens :][: options.tokens] for i in range(options.sequences)]
    print(timing.machine())
    report(endless(options.model), prompts)


if __name__ == "__main__":
    main()
