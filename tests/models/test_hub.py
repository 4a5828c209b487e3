"""Downloads from a mock of Hugging Face on loopback, and the causes given when they fail."""

import contextlib
import errno
import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import huggingface_hub
import pytest

from jaxaclnn.models import ModelError, hub
from tests.models.conftest import CONFIG

pytestmark = pytest.mark.extended

COMMITS = {"main": "0" * 40, "old": "1" * 40}
# The client reads its settings on import, so each takes a process, which tries several models.
PROGRAM = """
import json, sys, time
from jaxaclnn import models

time.sleep = lambda seconds: None  # between the client's retries
for argument in sys.argv[1:]:
    name, _, revision = f"some/{argument}".partition("@")
    try:
        model = models.load(name, revision=revision or None)
        models.load_tokenizer(name, revision=revision or None)
        print(json.dumps(f"a context of {model.config.context}"))
    except models.ModelError as error:
        print(json.dumps(str(error)))
"""
FOUND = "a context of 64"
REFUSALS = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "absent": (404, {"X-Error-Code": "RepoNotFound"}),
    "expired": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "down": (503, {}),
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/")
        revision = rest[1] if rest[1:] else "main"
        branch = {commit: x for x, commit in COMMITS.items()}.get(revision, revision)
        files = self.server.models.get(name if branch == "main" else f"{name}@{branch}")
        self.server.requests.append((name, *rest))
        if name not in self.server.models:
            self.answer(*REFUSALS.get(name, (404, {})))
        elif files is None:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif rest[:1] == ["tree"]:
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": x} for x in files]
            self.answer(200, {}, json.dumps(tree).encode())
        elif rest[:1] != ["resolve"]:
            self.answer(200, {}, json.dumps({"id": name, "sha": COMMITS[branch]}).encode())
        elif (body := files.get(rest[-1])) is None:
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            etag = hashlib.sha1(body).hexdigest()
            self.answer(200, {"X-Repo-Commit": COMMITS[branch], "ETag": etag}, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@contextlib.contextmanager
def serving(models, requests):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.requests = models, requests
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


def assert_causes(port, home, causes, **settings):
    others = {x: value for x, value in os.environ.items() if not x.startswith("HF_")}
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home)}
    settings |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment = others | settings | {"NO_PROXY": "127.0.0.1", "TQDM_DISABLE": "1"}
    line = [sys.executable, "-c", PROGRAM, *causes]
    finished = subprocess.run(line, capture_output=True, text=True, env=environment)
    assert (finished.returncode, finished.stderr) == (0, "")
    for outcome, cause in zip(finished.stdout.splitlines(), causes.values(), strict=True):
        assert cause in json.loads(outcome) and "\n" not in json.loads(outcome)


def test_each_failure_has_its_own_cause(folder, tmp_path):
    whole = {path.name: path.read_bytes() for path in folder.iterdir()}
    small = {name: whole[name] for name in ("config.json", "tokenizer.json")}
    index = json.dumps({"weight_map": {"lm_head.weight": "lost.safetensors"}}).encode()

    def changed(**settings):
        return whole | {"config.json": json.dumps(CONFIG | settings).encode()}

    models = {
        "whole@old": changed(max_position_embeddings=48),
        "family": changed(model_type="llama"),
        "rotary": changed(rope_scaling={"rope_type": "longrope"}),
        "bits": changed(quantization_config={"quant_method": "bitsandbytes"}),
        "modelopt": whole | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "INT3"}}'},
        "whole": whole,
        "pickled": small | {"pytorch_model.bin": b"weights"},
        "torn": small | {"model.safetensors.index.json": index},
        "adapted": whole | {"adapter_config.json": b"{}"},
        "half": small,
        "sparse": whole,
        "empty": {},
    }
    online = {
        "whole": FOUND,
        "whole@old": "a context of 48",
        "whole@new": "has no revision 'new'",
        "family": "model_type 'llama'",
        "rotary": "rope_type 'longrope'",
        "bits": "'bitsandbytes'",
        "modelopt": "'INT3'",
        "pickled": "weights in pytorch_model.bin",
        "torn": "has no lost.safetensors",
        "adapted": "has an adapter",
        "sparse": FOUND,
        "half": "has no weights",
        "empty": "has no config.json",
        "gated": "is gated",
        "absent": "no public model",
        "expired": "status 401 for some/expired: run hf auth login",
        "down": "status 503 for some/down: try again",
    }
    requests = []
    with serving(models, requests) as port, socket.socket() as refusing:
        assert_causes(port, tmp_path, online)
        fetched = {name for name, *path in requests if "/".join(path).endswith(".safetensors")}
        assert fetched == {"whole", "torn", "sparse"}
        next(tmp_path.glob("hub/*--sparse/snapshots/*/tokenizer.json")).unlink()
        partly = ("absent", "half", "sparse")
        offline = {"whole": FOUND, "whole@old": online["whole@old"]} | dict.fromkeys(
            partly, "offline mode is on"
        )
        assert_causes(port, tmp_path, offline, HF_HUB_OFFLINE="1")
        refusing.bind(("127.0.0.1", 0))
        unreachable = {"whole": FOUND} | dict.fromkeys(partly, "check your connection")
        assert_causes(refusing.getsockname()[1], tmp_path, unreachable)
        assert_causes(port, folder / "config.json", {"whole": "(Not a directory): set HF_HOME"})


def test_a_full_disk(monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fill)
    monkeypatch.setenv("HF_HUB_CACHE", "cache")
    with pytest.raises(ModelError, match=r"No space left on device\): set HF_HUB_CACHE"):
        hub.folder("some/whole", [], None)
