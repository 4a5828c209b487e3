"""The error for a model's files, and reading those in JSON."""

import json
from pathlib import Path
from typing import Any

FETCH_AGAIN = "correct it, or fetch the checkpoint again"


class ModelError(ValueError):
    """A model or an adapter that cannot be read or run. The message is one line that says why."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))  # a name from a file may hold anything


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: Path, error: BaseException) -> ModelError:
    """The error for a file, with its reader's reason."""
    return ModelError(f"{path} is missing or damaged ({one_line(error)}): {FETCH_AGAIN}")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
