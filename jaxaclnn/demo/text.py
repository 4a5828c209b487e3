"""Text files, as paragraphs and as tokens."""

import json
import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Protocol

from jaxaclnn.models import Config, ModelError

_HELD_OUT_CHARACTERS = 10_000


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...
    def decode(self, tokens: Sequence[int]) -> str: ...


def paragraphs(text: str) -> list[str]:
    """The stripped pieces between blank lines, whichever line endings the text has."""
    pieces = re.split(r"\n\s*\n", re.sub(r"\r\n?", "\n", text))
    return [piece.strip() for piece in pieces if piece.strip()]


def read(path: Path) -> list[str]:
    """The paragraphs of a file in UTF-8 or UTF-16."""
    try:
        data = path.read_bytes()
        found = paragraphs(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise ModelError(
            f"cannot read {path} ({error.strerror}): give --text a text file"
        ) from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if not found:
        raise ModelError(f"{path} is empty: give --text a file with at least one paragraph")
    return found


def python_docs() -> tuple[list[str], list[str]]:
    """Paragraphs of Python's own help topics: those to train on, and those held out."""
    return with_held_out(piece for topic in topics.values() for piece in paragraphs(topic))


def with_held_out(pieces: Iterable[str]) -> tuple[list[str], list[str]]:
    """The paragraphs to train on, and up to about a tenth of the text apart from them."""
    training = sorted(set(pieces))  # a held-out paragraph must not also be trained on
    random.Random(0).shuffle(training)
    enough = min(_HELD_OUT_CHARACTERS, sum(map(len, training)) / 10)
    held_out: list[str] = []
    while sum(map(len, held_out)) < enough and len(training) > 1:
        held_out.append(training.pop())
    return training, held_out


def sequences(pieces: Iterable[str], tokenizer: Tokenizer, config: Config) -> list[list[int]]:
    """The tokens of those paragraphs that have something to predict."""
    found = [tokens for tokens in map(tokenizer.encode, pieces) if len(tokens) > 1]
    if not found:
        raise ModelError("the text has nothing to predict: write a paragraph of two tokens or more")
    if (longest := max(map(len, found))) > config.context:
        raise ModelError(
            f"a paragraph has {longest} tokens and the model takes {config.context}: "
            "add blank lines"
        )
    require_known(map(max, found), config.vocabulary)
    return found


def require_known(tokens: Iterable[int], vocabulary: int) -> None:
    if max(tokens) >= vocabulary:
        raise ModelError(
            "the tokenizer has tokens that the model lacks: fetch the checkpoint again"
        )


class Bytes:
    """The tiny model's tokenizer."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")
