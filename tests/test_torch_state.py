"""What torch does around a model hides no fault and causes no alarm, and is left as it was."""

import copy
from unittest.mock import Mock

import pytest

import redkey
from redkey.targets.settings import Settings
from redkey_properties.frameworks import seeded
from redkey_properties.frameworks.products import formats_in_use

pytestmark = pytest.mark.peer
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 24}
FACTS = {"vocab_size": 96, "max_length": 24, "arrays": "torch"}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def llama(torch):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True)).eval()


def broken(*subjects, **keywords):
    report = redkey.check(*subjects, **{"profile": "quick"} | keywords)
    assert report.ok or any(result.verdict.broken for result in report.results), report
    return [result.claim for result in report.results if result.verdict.broken]


def test_a_gate_that_starts_at_zero_hides_no_leak(torch, llama):
    llama.gate = torch.nn.Parameter(torch.zeros(()))

    def forward(ids):
        logits = llama(ids).logits
        return logits + llama.gate * logits.mean(dim=1, keepdim=True)

    assert broken(redkey.Decoder(forward, **FACTS), claims="causal") == ["causal.no_future"]
    assert llama.gate == 0


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_zero_end_of_a_fused_matrix_hides_no_leak(torch, llama, offloaded):
    models = {"fused": torch.nn.Linear(96, 192, bias=False).eval()}
    models["fused"].weight.data[96:] = 0
    if offloaded:
        pytest.importorskip("accelerate").cpu_offload(models["fused"], execution_device="cpu")

    def forward(ids):
        own, shared = models["fused"](llama(ids).logits).chunk(2, dim=-1)
        return own + shared.mean(dim=1, keepdim=True)

    assert broken(redkey.Decoder(forward, **FACTS), claims="causal") == ["causal.no_future"]


def test_zeros_are_back_after_an_interrupt(llama):
    weight = llama.model.layers[0].self_attn.o_proj.weight
    weight.data.zero_()

    def forward(ids):
        if llama.model.layers[0].self_attn.o_proj.weight.any():
            raise KeyboardInterrupt
        return llama(ids)

    with pytest.raises(KeyboardInterrupt):
        redkey.check(redkey.Decoder(forward, **FACTS))
    assert not weight.any()


def test_zeros_hide_no_difference_from_an_original_that_has_them_too(llama):
    llama.model.layers[0].self_attn.o_proj.weight.data.zero_()
    original, port = redkey.from_transformers(llama), copy.deepcopy(llama)
    assert broken(redkey.from_transformers(port), against=original, claims="numerics") == []
    port.model.layers[0].self_attn.scaling = 1
    assert broken(redkey.from_transformers(port), against=original, claims="numerics")


def test_a_function_stays_compiled_on_every_shape(torch):
    def wrong_when_long(graph, examples):
        factor = 2 if max(example.shape[2] for example in examples) > 16 else 1
        return lambda *arrays: [factor * output for output in graph(*arrays)]

    def attend(query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    compiled = torch.compile(attend, backend=wrong_when_long, dynamic=False)
    subject = redkey.Attention(compiled, causal=False, arrays="torch", max_length=20)
    assert broken(subject, claims="attention.normalised") == ["attention.normalised"]
    ones = torch.ones(1, 1, 99, 4)
    assert compiled(ones, ones, ones).mean().round() == 2  # the user's next shape is compiled too


def test_autocast_needs_no_declaration(torch, llama):
    def mixed(ids):
        with torch.autocast("cpu", torch.bfloat16):
            return llama(ids).logits.float().tanh()

    @torch.autocast("cpu", torch.bfloat16)
    def attend(query, key, value):
        return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value

    original = redkey.Decoder(lambda ids: llama(ids).logits.tanh(), **FACTS)
    assert broken(redkey.Decoder(mixed, against=original, **FACTS)) == []
    kernel = redkey.Attention(lambda q, k, v: attend(q, k, v).float(), causal=False, arrays="torch")
    assert broken(kernel, claims="attention.values") == []


def test_a_training_steps_formats_are_tried_and_not_read_off_flags(torch, llama):
    """Once TF32 is set as transformers sets it, reading torch's older flag raises."""
    ids = torch.tensor([[1, 2]])
    with Settings().active(), formats_in_use() as formats:
        torch.backends.fp32_precision = "tf32"
        llama(ids)
        assert formats <= {"float32", "tf32"}
        with torch.autocast("cpu", torch.bfloat16):
            llama.model.norm(torch.ones(32))
    assert "bfloat16" in formats


def test_a_flag_that_the_processor_ignores_excuses_nothing(torch, llama):
    original = redkey.Decoder(lambda ids: llama(ids).logits, **FACTS)
    port = redkey.Decoder(lambda ids: 1.001 * llama(ids).logits, against=original, **FACTS)
    with Settings().active():
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert broken(port, claims="numerics") == ["numerics.original"]


@pytest.mark.parametrize(
    ("setting", "reading"),
    [
        ("torch.set_float32_matmul_precision('high')", "torch.get_float32_matmul_precision()"),
        ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
        ("torch.backends.fp32_precision = 'tf32'", "torch.backends.mkldnn.matmul.fp32_precision"),
        ("torch.set_autocast_enabled('cpu', True)", "torch.is_autocast_enabled('cpu')"),
        ("torch.set_default_dtype(torch.float64)", "torch.get_default_dtype()"),
        ("torch.compiler.set_stance('force_eager')", "torch._dynamo.eval_frame._stance.stance"),
        ("torch.set_flush_denormal(True)", "bool(torch.tensor(1e-40) * 1 > 0)"),
    ],
)
def test_a_targets_settings_are_its_own(torch, project, monkeypatch, setting, reading):
    pytest.importorskip("torch._dynamo")
    usual = str(eval(reading))
    code = """
import torch
{0}
def forward(ids):
    assert str({1}) {2} {3!r}
    return toy(ids)
subject = decoder(forward)
"""
    project(code.format(setting, reading, "!=", usual), "a.py")
    monkeypatch.chdir(project(code.format("", reading, "==", usual), "b.py"))
    assert broken("a.py:subject", "b.py:subject", claims="causal.no_future") == []
    assert broken("a.py:subject", against="b.py:subject", claims="numerics") == []
    assert str(eval(reading)) == usual


@pytest.mark.parametrize("started", [True, False])
def test_an_accelerators_generators_are_seeded_and_put_back(torch, monkeypatch, started):
    device = Mock(**{"is_initialized.return_value": started})
    monkeypatch.setattr(torch, "xpu", device)
    with seeded(7):
        device.manual_seed_all.assert_called_once_with(7)
    if started:
        device.set_rng_state_all.assert_called_once_with(device.get_rng_state_all())
    else:
        device.get_rng_state_all.assert_not_called()
        device.manual_seed_all.assert_called_with(torch.initial_seed())


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("LoraConfig", {"use_dora": True, "modules_to_save": ["norm"]}),
        ("IA3Config", {}),
        ("PromptTuningConfig", {"num_virtual_tokens": 4}),
        ("PrefixTuningConfig", {"num_virtual_tokens": 4}),
    ],
)
def test_a_peft_model_passes(llama, method, options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama, getattr(peft, method)(task_type="CAUSAL_LM", **options))
    assert broken(redkey.from_transformers(model.eval())) == []


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_an_adapter_folder_is_loaded_with_its_base(llama, tmp_path, task):
    peft, hf = pytest.importorskip("peft"), pytest.importorskip("transformers")
    llama.save_pretrained(tmp_path / "base")
    auto = hf.AutoModelForSequenceClassification if task == "SEQ_CLS" else hf.AutoModelForCausalLM
    base = auto.from_pretrained(tmp_path / "base", num_labels=3)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    adapter, original = f"hf:{tmp_path / 'adapter'}", redkey.from_transformers(model.eval())
    assert broken(adapter, against=original) == []
    assert broken(adapter, against=redkey.from_transformers(model.unload()), claims="numerics")


def test_an_offloaded_model_passes(llama):
    accelerate = pytest.importorskip("accelerate")
    original = redkey.from_transformers(copy.deepcopy(llama))
    offloaded = accelerate.cpu_offload(llama, execution_device="cpu")
    assert broken(redkey.from_transformers(offloaded), against=original) == []
