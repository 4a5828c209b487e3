"""Talks to `torch_side.py` or `llama_side.py`, each of which runs in an interpreter of its own."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Ask = Callable[..., Any]


@contextlib.contextmanager
def process(name: str, python: str) -> Iterator[Ask]:
    """Yields `ask(function, **arguments)`, which calls that function of `<name>_side.py`."""
    command = [python, str(Path(__file__).with_name(f"{name}_side.py"))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(function: str, **arguments: Any) -> Any:
            print(json.dumps([function, arguments]), file=peer.stdin, flush=True)
            answer = peer.stdout.readline()
            if not answer:
                raise SystemExit(f"the {name} peer failed in {function}; its error is above")
            return json.loads(answer)

        yield ask
