"""`transformers serve` and llama-server give the findings of docs/engines.md, and no others."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import redkey

pytestmark = pytest.mark.filterwarnings("ignore:.*in case it charges")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def running(*command):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        root = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), direct.open(f"{root}/health", timeout=5):
                    break
                time.sleep(0.2)
            yield f"{root}/v1"
        finally:
            server.kill()


def broken(report):
    return {result.claim: result.causes for result in report.results if result.verdict.broken}


@pytest.mark.peer
def test_transformers_serve_from_text_alone(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("uvicorn")
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        **sizes,
        num_hidden_layers=2,
        max_position_embeddings=512,
        initializer_range=0.5,
    )
    for part in transformers.LlamaForCausalLM(config), tokenizer:
        part.save_pretrained(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("PYTHONWARNINGS")
    with running(Path(sys.executable).with_name("transformers"), "serve", tmp_path) as url:
        report = redkey.check(url, against=f"hf:{tmp_path}")
    assert broken(report) == {"server.stop": ("stop.kept",)}, str(report)
    held = {result.claim for result in report.results if result.verdict.held}
    assert {"server.numbers", "server.chat", "server.concurrent"} <= held


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    conversion, gguf = pytest.importorskip("conversion"), pytest.importorskip("gguf")
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    files = tmp_path_factory.mktemp("gguf")

    def start(kind, *options):
        if not (path := files / f"{kind}.gguf").exists():
            converter = conversion.get_model_class("LlamaForCausalLM")
            converter(folder, gguf.LlamaFileType[f"MOSTLY_{kind}"], path, eager=True).write()
        program = Path(sys.prefix, "conda/bin/llama-server")
        return running(program, "-m", path, "-np", 4, "-c", 32768, *options)

    return start


@pytest.mark.engine
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_llama_server_passes(llama_server, kind):
    with llama_server(kind) as url:
        report = redkey.check(url, against=f"hf:{SMOL}")
    assert all(result.verdict.held for result in report.results), str(report)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("options", "claim", "words"),
    [
        (["--rope-freq-base", 10000], "server.numbers", "rope_theta` were"),
        (["--chat-template", "zephyr"], "server.chat", "chat template is not the original's"),
    ],
)
def test_llama_server_started_wrongly(llama_server, options, claim, words):
    with llama_server("Q8_0", *options) as url:
        (result,) = redkey.check(url, against=f"hf:{SMOL}", claims=claim).results
    assert (result.verdict, words in " ".join(result.notes)) == ("fail", True)
