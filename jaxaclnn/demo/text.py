"""Text files, as paragraphs or as JSON."""

import codecs
import json
import random
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from jaxaclnn.demo import DemoError

_HELD_OUT_CHARACTERS = 10_000


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    end_tokens: frozenset[int] = frozenset()


def paragraphs(text: str) -> list[str]:
    """The stripped pieces between blank lines, whichever line endings the text has."""
    pieces = re.split(r"\n\s*\n", re.sub(r"\r\n?", "\n", text))
    return [piece.strip() for piece in pieces if piece.strip()]


def read(path: Path) -> list[str]:
    """The paragraphs of a file in UTF-8, or in UTF-16 if it starts with that byte order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DemoError(f"cannot read {path} ({error.strerror}): give --text a text file") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without its mark can pass for UTF-8
        raise DemoError(f"{path} is not UTF-8 text: save it as UTF-8")
    found = paragraphs(text)
    if not found:
        raise DemoError(f"{path} is empty: give --text a file with at least one paragraph")
    return found


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, error) from None


def damaged(path: Path, error: BaseException) -> DemoError:
    """The error for a checkpoint's file, with its reader's reason."""
    cause = " ".join(str(error).split())
    return DemoError(
        f"{path} is missing or damaged ({cause}): correct it, or fetch the checkpoint again"
    )


def python_docs() -> tuple[list[str], list[str]]:
    """Paragraphs of Python's own help topics: those to train on, and those held out."""
    # Topics repeat one another, and a held-out paragraph must not also be trained on.
    training = sorted({piece for topic in topics.values() for piece in paragraphs(topic)})
    random.Random(0).shuffle(training)
    held_out: list[str] = []
    while sum(map(len, held_out)) < _HELD_OUT_CHARACTERS:
        held_out.append(training.pop())
    return training, held_out


def require_known(tokens: Iterable[int], vocabulary: int) -> None:
    if max(tokens) >= vocabulary:
        raise DemoError("the tokenizer has tokens that the model lacks: fetch the checkpoint again")


def byte_tokens(paragraph: str) -> list[int]:
    return list(paragraph.encode())


BYTES = Tokenizer(
    byte_tokens, lambda tokens: bytes(tokens).decode(errors="replace")
)  # the tiny model's
