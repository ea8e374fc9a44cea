"""Where subjects run. `meta` is the second device that every machine has."""

from unittest.mock import Mock

import numpy as np
import pytest

import redkey
from redkey.targets import loading
from redkey_properties.frameworks import devices

QUICK = {"profile": "quick", "claims": "output"}
ABSENT = "cuda:99"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def empty_devices(monkeypatch):
    monkeypatch.setattr(devices, "_HOMES", type(devices._HOMES)())


@pytest.fixture
def checkpoint(tmp_path, torch):
    """A target in bfloat16."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).to(torch.bfloat16).save_pretrained(tmp_path / "gpt")
    return f"hf:{tmp_path / 'gpt'}"


@pytest.fixture
def accelerator(torch, monkeypatch):
    """Makes `meta` torch's accelerator, with the functions of `torch.cuda` that tell of a GPU."""
    backend = Mock(**{"mem_get_info.return_value": (10**9, 10**9)})
    backend.get_device_name.return_value = "Mock 100"
    monkeypatch.setattr(torch, "meta", backend, raising=False)
    monkeypatch.setattr(devices, "_accelerator", lambda _: "meta")
    return backend


def weights(target, **how):
    [subject] = loading.Loader(loading.Loading(**how)).load(target)
    return {(str(each.device), str(each.dtype)) for each in subject.subject.parameters.values()}


def test_numpy_arrays_are_on_no_other_device():
    assert redkey.Sampler(np.argmax, device="cpu").device_for("sample") is None
    with pytest.raises(redkey.UsageError, match="arrays="):
        redkey.Sampler(np.argmax, device="cuda")


@pytest.mark.peer
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_input_of_a_kernel_is_on_its_device(torch, precision):
    seen = set()

    def attend(query, key, value, keep, bias):
        seen.update(each.device.type for each in (query, key, value, keep, bias))
        return torch.zeros(query.shape)

    facts = {"arrays": "torch", "precision": precision, "max_length": 4, "device": "meta"}
    report = redkey.check(redkey.Attention(attend, causal=True, **facts), claims="attention.output")
    assert (seen, report.hardware["device"]) == ({"meta"}, "meta")


@pytest.mark.peer
def test_a_sampler_gets_its_logits_on_its_device(torch):
    seen = set()

    def sample(logits):
        seen.add(logits.device.type)
        return torch.zeros(len(logits), dtype=int)

    subject = redkey.Sampler(sample, top_k=1, arrays="torch", device=torch.device("meta"))
    redkey.check(subject, claims="sampling.output", profile="quick")
    assert seen == {"meta"}


@pytest.mark.peer
def test_jax_commits_the_inputs_to_the_device():
    pytest.importorskip("jax")
    seen = set()

    def sample(logits):
        seen.add(logits.committed)
        return np.asarray(logits).argmax(1)

    subject = redkey.Sampler(sample, top_k=1, arrays="jax", device="cpu:0")
    redkey.check(subject, claims="sampling.output", profile="quick")
    assert seen == {True}


@pytest.mark.peer
@pytest.mark.parametrize("arrays", ["torch", "jax"])
@pytest.mark.parametrize("device", [ABSENT, "abacus", "cpu:x"])
def test_a_subject_refuses_a_device_that_is_not_there(arrays, device):
    pytest.importorskip(arrays)
    with pytest.raises(redkey.UsageError, match=f"Sampler: .*'{device}'"):
        redkey.Sampler(np.argmax, arrays=arrays, device=device)


@pytest.mark.peer
@pytest.mark.parametrize("start", [redkey.check, redkey.tests])
def test_a_run_refuses_it_before_anything_loads(torch, start):
    with pytest.raises(redkey.UsageError, match=ABSENT):
        start("hf:nowhere", device=ABSENT)


@pytest.mark.peer
def test_a_device_that_nothing_takes_is_pointed_out(torch, toy_code):
    with pytest.warns(UserWarning, match="meta"):
        assert "device" not in redkey.check(toy_code["good"], device="meta", **QUICK).hardware


@pytest.mark.peer
def test_the_default_is_torchs_accelerator(torch, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    for has_one, kind in (True, "meta"), (False, "cpu"):
        monkeypatch.setattr(torch.accelerator, "is_available", Mock(return_value=has_one))
        assert devices.torch_device().type == kind


@pytest.mark.peer
def test_an_accelerator_runs_the_checkpoints_own_dtype(checkpoint, accelerator):
    assert weights(checkpoint) == {("meta", "torch.bfloat16")}
    assert weights(checkpoint, device="cpu") == {("cpu", "torch.float32")}


@pytest.mark.peer
def test_the_devices_own_memory_decides_what_fits(checkpoint, accelerator):
    accelerator.mem_get_info.return_value = 1000, 10**9
    with pytest.raises(redkey.UsageError, match=r"memory of meta.*--device"):
        weights(checkpoint)
    assert weights(checkpoint, device="cpu")


@pytest.mark.peer
def test_the_device_is_recorded_and_repeated(checkpoint, accelerator):
    for asked, named, recorded in (None, "meta", "meta (Mock 100)"), ("cpu", "cpu", "cpu"):
        report = redkey.check(checkpoint, claims="parameters.count", device=asked)
        assert report.hardware["device"] == recorded
        assert f"--device {named}" in report.results[0].again


@pytest.mark.peer
def test_an_original_runs_there_too(checkpoint, accelerator, toy_code):
    toy = toy_code["decoder"](toy_code["toy"], vocab_size=50)
    report = redkey.check(toy, against=checkpoint, device="meta", claims="parameters.count")
    assert report.hardware["device"] == "meta (Mock 100)"
    assert "device='meta'" in report.results[0].again


@pytest.mark.peer
def test_checkpoints_take_turns_on_a_device(torch, monkeypatch):
    class Movable(torch.nn.Embedding):
        def to(self, device):
            self.place = str(device)

        def forward(self, ids):
            together.add(tuple(each.place for each in models))
            return super().forward(ids).cumsum(1)

    together, models = set(), [Movable(20, 8).eval() for _ in range(3)]
    first, second, original = (
        redkey.Decoder(devices.place(each, torch.device("cuda")), vocab_size=20, max_length=8)
        for each in models
    )
    together.clear()
    redkey.check(first, second, against=original, **QUICK)
    assert together == {("cuda", "cpu", "cuda"), ("cpu", "cuda", "cuda")}

    monkeypatch.setattr(devices, "memory_of", lambda _: 100)
    assert devices.room_for(10, torch.device("cuda"))
    assert models[1].place == "cuda"
    assert devices.room_for(60, torch.device("cuda"))
    assert models[1].place == "cpu"


@pytest.mark.peer
@pytest.mark.parametrize(
    "words",
    [
        ("redkey", "check", "TARGET", "--claim=parameters.count", "--device=meta", "--json=run"),
        (
            "pytest",
            "--redkey",
            "TARGET",
            "--redkey-claim=parameters.count",
            "--redkey-device=meta",
            "--redkey-json=run",
        ),
    ],
    ids=lambda words: words[0],
)
def test_the_option_reaches_the_saved_run(words, checkpoint, shell, tmp_path):
    shell(*(checkpoint if word == "TARGET" else word for word in words))
    run = redkey.Report.load(tmp_path / "run")
    assert run.hardware["device"] == "meta"
    assert "--device meta" in run.results[0].again
