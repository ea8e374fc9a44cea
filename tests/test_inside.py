"""Comparing module by module: where a fault is placed, and that no model is changed."""

import copy

import pytest

import redkey
from redkey_properties.adapters.hf import loading
from redkey_properties.original import explain
from redkey_reports import stored

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def hf(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def original(torch, hf):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = hf.LlamaConfig(
        vocab_size=96,
        num_hidden_layers=4,
        max_position_embeddings=72,
        initializer_range=0.1,
        **sizes,
    )
    return hf.LlamaForCausalLM(config).eval()


@pytest.fixture
def half(original):
    return copy.deepcopy(original).bfloat16()


def report_of(model, original):
    subject = model if isinstance(model, redkey.Decoder) else redkey.from_transformers(model)
    against = redkey.from_transformers(original)
    return redkey.check(subject, against=against, claims="numerics.original", profile="quick")


def result_of(model, original):
    return report_of(model, original).results[-1]


def test_an_honest_half_copy_agrees_inside_and_both_are_left_as_they_were(half, original, torch):
    before = [copy.deepcopy(model.state_dict()) for model in (half, original)]
    result = result_of(half, original)
    assert (result.verdict, "Inside" in result.message) == ("pass", True)
    assert "KL divergence" in result.coverage
    torch.testing.assert_close([half.state_dict(), original.state_dict()], before, rtol=0, atol=0)
    assert not torch.nn.modules.module._global_forward_hooks


def test_a_row_that_cannot_be_watched_is_named(half, original, torch):
    def forward(ids, positions=None):
        is_far = positions is not None and positions[0, 0] > 0
        if is_far and torch.nn.modules.module._global_forward_hooks:
            raise RuntimeError("no hooks")
        return half(ids, position_ids=positions).logits

    facts = {"vocab_size": 96, "max_length": 100_000, "arrays": "torch"}
    against = redkey.Decoder(
        lambda ids, positions=None: original(ids, position_ids=positions).logits, **facts
    )
    subject = redkey.Decoder(forward, against=against, **facts)
    result = redkey.check(subject, claims="numerics.original", profile="quick").results[-1]
    assert "Modules could not be compared in a row of 61 tokens from position" in result.coverage


def test_a_fault_that_hides_at_the_outputs_is_placed_and_named(half, original):
    half.model.layers[2].self_attn.scaling *= 1.1
    result = result_of(half, original)
    assert (result.verdict, result.module) == ("fail", "model.layers.2.self_attn")
    assert result.causes[0].startswith("attention.scale")


def test_another_activation_is_named(half, original, torch):
    half.model.layers[3].mlp.act_fn = torch.nn.GELU()
    result = result_of(half, original)
    assert (result.module, result.causes) == ("model.layers.3.mlp.act_fn", ("activation.other",))


def test_a_fault_of_no_known_kind_is_placed_saved_and_plotted(half, original, tmp_path):
    half.model.layers[1].self_attn.o_proj.weight.data[:, :16] = 0
    report = report_of(half, original)
    result = report.results[-1]
    assert (result.module, result.causes) == ("model.layers.1.self_attn.o_proj", ())
    assert [each.along for each in result.evidence] == ["module", "position"]
    assert stored.loads(stored.dumps(report)).results[-1] == result
    page = report.write(tmp_path).read_text()
    assert "Along the layers" in page
    assert "Along the row" in page


def test_modules_are_matched_by_their_values(half, original, torch):
    class Fused(torch.nn.Module):
        def __init__(self, mlp, factor):
            super().__init__()
            self.both, self.out = torch.nn.Linear(1, 1, bias=False), mlp.down_proj
            self.both.weight.data = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            self.factor = factor

        def forward(self, x):
            gate, up = self.both(x).chunk(2, -1)
            return self.out(torch.nn.functional.silu(self.factor * gate) * up)

    for index, layer in enumerate(half.model.layers):
        layer.mlp = Fused(layer.mlp, 1.1 if index == 2 else 1)
    net = torch.nn.ModuleDict({"net": half}).eval()
    facts = {"vocab_size": 96, "max_length": 72, "arrays": "torch"}
    result = result_of(redkey.Decoder(lambda ids: net["net"](ids).logits, **facts), original)
    assert result.module == "net.model.layers.2.mlp"
    assert "the original's `model.layers.2.mlp`" in result.message


def test_a_large_model_gets_its_cause_from_one_module(original, monkeypatch):
    monkeypatch.setattr(explain, "_SEARCHABLE", (0, 0, 0))
    other = copy.deepcopy(original)
    other.model.layers[2].input_layernorm.variance_epsilon = 1e-2
    result = result_of(other, original)
    assert (result.module, result.causes) == ("model.layers.2.input_layernorm", ("norm.epsilon",))


@pytest.mark.parametrize(("factor", "module"), [(1, ""), (1.08, "model.layers.1.self_attn")])
def test_a_port_is_looked_into_too(factor, module, hf, torch):
    def load(folder):
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
        for layer in model.model.layers[1:]:
            layer.self_attn.scaling *= factor
        return lambda ids: model(ids).logits

    port = redkey.Port(load, family="llama", arrays="torch")
    result = redkey.check(port, claims="numerics.values", profile="quick").results[-1]
    assert (result.verdict, result.module) == ("fail" if module else "pass", module)


def test_a_port_gets_rows_past_a_real_chunk(hf, torch):
    def load(folder):
        model = hf.AutoModelForCausalLM.from_pretrained(folder).eval()
        return lambda ids: (
            model(ids).logits * (1 + 0.1 * (torch.arange(ids.shape[1]) >= 256))[:, None]
        )

    port = redkey.Port(load, family="phi", arrays="torch")
    assert (
        redkey.check(port, claims="numerics.values", profile="quick").results[-1].verdict == "fail"
    )


def test_a_narrow_copy_stands_in_for_a_checkpoint(original, hf, tmp_path, monkeypatch):
    original.save_pretrained(tmp_path)
    monkeypatch.setattr(loading, "LARGEST", 0)

    def no_future():
        return redkey.check(f"hf:{tmp_path}", claims="causal.no_future", profile="quick").results[
            -1
        ]

    held = no_future()
    assert (held.verdict, "narrow copy" in held.message) == ("pass", True)
    plain = hf.models.llama.modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        hf.models.llama.modeling_llama.LlamaMLP,
        "forward",
        lambda self, x: plain(self, x.roll(-1, 1)),
    )
    assert no_future().verdict == "fail"


@pytest.fixture(scope="module")
def mixture(torch, hf):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = hf.MixtralConfig(
        vocab_size=96,
        num_hidden_layers=2,
        max_position_embeddings=72,
        initializer_range=0.1,
        num_local_experts=16,
        **sizes,
    )
    return hf.MixtralForCausalLM(config).eval()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_honest_mixture_of_experts_passes(dtype, mixture, torch):
    assert result_of(copy.deepcopy(mixture).to(getattr(torch, dtype)), mixture).verdict == "pass"


def test_one_lost_expert_is_placed(mixture):
    half = copy.deepcopy(mixture).bfloat16()
    half.model.layers[1].mlp.experts.down_proj.data[3] = 0
    result = result_of(half, mixture)
    assert (result.verdict, result.module) == ("fail", "model.layers.1.mlp.experts")


def test_a_tensor_that_is_like_none_is_placed_by_its_neighbours(half, original):
    half.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert result_of(half, original).module == "model.layers.0.mlp.up_proj"
