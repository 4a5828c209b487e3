"""Downloads from Hugging Face, and why one failed."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging, tqdm

from jaxaclnn.models.files import ModelError


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def file(name: str, file_name: str, revision: str | None) -> Path:
    with _failures(name, revision):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file_name, revision=revision))
        except errors.LocalEntryNotFoundError:
            raise  # the hub was not reached, and may well have it
        except errors.EntryNotFoundError:
            raise ModelError(f"{name} has no {file_name}: check the name") from None


def folder(name: str, patterns: list[str], revision: str | None, *, bar: bool = False) -> Path:
    """If the hub cannot be reached, it holds whatever part is in the cache."""
    options: dict[str, Any] = {"revision": revision, "tqdm_class": None if bar else _NoBar}
    with _failures(name, revision):
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **options))


def file_names(name: str, revision: str | None) -> list[str]:
    """Never from the cache."""
    with _failures(name, revision):
        return huggingface_hub.list_repo_files(name, revision=revision)


@contextlib.contextmanager
def _failures(name: str, revision: str | None) -> Iterator[None]:
    """Turns whatever the hub's client raises, and the retries it logs, into one line."""
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # its HTTP library, and so the types, differ between versions
        raise ModelError(_cause(name, revision, error)) from None
    finally:
        logging.set_verbosity(level)


def _cause(name: str, revision: str | None, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error  # why the hub was no help
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: ask for access on its Hugging Face page, and run hf auth login"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name} is no folder and no public model on the hub: check the name"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}: give one of its branches, tags or commits"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        advice = "run hf auth login" if status in (401, 403) else "try again later"
        return (
            f"Hugging Face answers with status {status} for {name}: "
            f"{advice}, or give a local folder"
        )
    if isinstance(error, OSError) and (
        error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)
    ):
        variable = "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"
        return (
            f"cannot use Hugging Face's cache at {error.filename or constants.HF_HUB_CACHE} "
            f"({error.strerror}): set {variable} to a folder that you can write to"
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f"offline mode is on, and the cache lacks all or part of {name}: "
            "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or give a local folder"
        )
    return (
        f"cannot download {name} from Hugging Face ({type(error).__name__}): "
        "check your connection, or give a local folder"
    )
