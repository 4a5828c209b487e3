"""A checkpoint's tokenizer and chat template."""

import contextlib
import datetime
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from jaxaclnn.models import checkpoint, hub
from jaxaclnn.models.files import ModelError, damaged, one_line, read_json

_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_SETTINGS = "special_tokens_map.json", "tokenizer_config.json"


def load_tokenizer(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> "Tokenizer":
    """Reads `tokenizer.json` from a folder, or else from Hugging Face, as `load` finds a model."""
    name = os.fspath(name_or_folder)
    if not (folder := checkpoint.local_folder(name, revision)):
        hub.file(name, _TOKENIZER, revision)
        folder = hub.folder(name, [_TOKENIZER, _TEMPLATE, *_SETTINGS], revision)
    return Tokenizer(folder)


class Tokenizer:
    """Text to tokens and back, from `load_tokenizer`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._failures():
            self._loaded = _without_limits(tokenizers.Tokenizer.from_file(str(folder / _TOKENIZER)))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The text as it is, unless asked to add such tokens as Mixtral's first."""
        with self._failures():
            return self._loaded.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """It leaves special tokens out."""
        ids = list(map(int, tokens))
        with self._failures():
            return self._loaded.decode(ids)

    def chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The text to `encode` for the assistant's next turn. The template runs in a sandbox.

        Args:
            messages: each with a "role" and its "content".
            variables: more for the template, such as `tools` or `enable_thinking`.
        """
        settings: dict[str, Any] = {}
        for path in (self._folder / name for name in _SETTINGS):
            settings |= read_json(path) if path.exists() else {}
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token
        }
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # What transformers gives its templates.
        sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        sandbox.globals["raise_exception"] = _refuse
        given = {"tools": None, "documents": None, "add_generation_prompt": True} | variables
        try:
            template = sandbox.from_string(self._template(settings))
            return template.render(special | given, messages=messages)
        except ModelError:
            raise
        except Exception as error:  # a template can raise anything
            raise ModelError(f"{self._folder}'s chat template fails: {one_line(error)}") from None

    def _template(self, settings: dict[str, Any]) -> str:
        if (path := self._folder / _TEMPLATE).exists():
            return path.read_text("utf-8-sig")
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = {x["name"]: x["template"] for x in template}.get("default")
        if not template:
            raise ModelError(f"{self._folder} has no chat template: give it plain text")
        return template

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, TypeError):
            raise
        except BaseException as error:  # a panic in its Rust has no narrower type
            raise damaged(self._folder / _TOKENIZER, error) from None


def _without_limits(loaded: Any) -> Any:
    """A file may ask for its texts to be cut or padded."""
    if hasattr(loaded, "compile"):  # since tokenizers 1.0
        loaded.padding = loaded.truncation = None
        return loaded.compile()
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
