"""`hf:NAME` only ever downloads, and reads no pickle. The hub here is a mock on loopback."""

import json
import os
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module

import pytest

import redkey
from redkey_properties.adapters import hf

pytestmark = pytest.mark.peer

SIZES = {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}


class Hub(BaseHTTPRequestHandler):
    """Serves its server's folder as `own/model`, and as `own/gated` but for the weights."""

    def do_HEAD(self):
        _, _, repository, *_, name = self.path.partition("?")[0].split("/")
        file, body = self.server.folder / name, b""
        if repository == "missing":
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif repository == "locked" or (repository == "gated" and name != "config.json"):
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif file.is_file():
            body = file.read_bytes()
            status, headers = 200, {"ETag": sha1(body).hexdigest()}
        else:
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for item in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(body)}).items():
            self.send_header(*item)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    transformers = pytest.importorskip("transformers")
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))


@pytest.fixture
def served(model, tmp_path, monkeypatch):
    """The folder that the hub serves. A conversion is only recorded, and fails the test."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = tmp_path / "served"
    model.save_pretrained(server.folder)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    asked = []
    loader = import_module("transformers.modeling_utils")
    monkeypatch.setattr(loader, "auto_conversion", lambda *given, **_: asked.append(given))
    yield server.folder
    server.shutdown()
    server.server_close()
    assert not asked
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


def pickle_as(name, model, folder):
    (folder / "model.safetensors").unlink()
    pytest.importorskip("torch").save(model.state_dict(), folder / name)


def test_safetensors_are_downloaded(served):
    (subject,) = hf.load("own/model")
    assert subject.vocab_size == 50


def test_a_pickle_on_the_hub_is_refused_and_not_converted(served, model):
    pickle_as("pytorch_model.bin", model, served)
    with pytest.raises(redkey.UsageError, match=r"pickle .* never read"):
        hf.load("own/model")
    assert hf.load("own/model", tiny=True)


def test_an_index_that_names_a_pickle_is_refused(served, model):
    pickle_as("shard.bin", model, served)
    index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "shard.bin")}
    (served / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in "own/model", str(served):
        with pytest.raises(redkey.UsageError, match=r"'shard.bin'.* never read"):
            hf.load(name)


def test_a_configuration_that_names_a_pickle_is_refused(served, model):
    pickle_as("adapter_model.bin", model, served)
    settings = model.config.to_dict() | {"transformers_weights": "adapter_model.bin"}
    (served / "config.json").write_text(json.dumps(settings))
    with pytest.raises(redkey.UsageError, match="never read"):
        hf.load(str(served))


@pytest.mark.parametrize(
    ("name", "cause"), [("gated", "is gated"), ("locked", "is gated"), ("missing", "nor such a")]
)
def test_the_hub_s_reason_is_given(served, name, cause):
    with pytest.raises(redkey.UsageError, match=cause):
        hf.load(f"own/{name}")
