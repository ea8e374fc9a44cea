"""Gradients and steps of learners in torch, whose weights and losses are found unasked."""

import copy

import pytest

import redkey
from redkey_properties.training.harness import slopes

pytestmark = pytest.mark.peer

SIZES = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.1, "pad_token_id": 0}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def model(torch):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).eval()


def learner(model, **functions):
    return redkey.Learner(redkey.from_transformers(model, max_length=32), shifts=True, **functions)


def result(subject, claim):
    return redkey.check(subject, claims=claim, profile="quick").results[-1]


def without_its_term(model, layer=1):
    norm = model.model.layers[layer].input_layernorm

    def forward(x):
        scale = (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt().detach()
        return norm.weight * (x * scale).to(x.dtype)

    norm.forward = forward
    return model


def test_the_gradients_that_are_returned_are_the_ones_judged(model):
    def accumulate(batches):
        model.zero_grad()
        model(batches[0][0], labels=batches[0][1]).loss.backward()
        return [-3 * weight.grad for weight in model.parameters()]

    found = result(learner(model, accumulate=accumulate), "gradients.derivative")
    assert (found.causes, found.module) == (("gradients.constant_factor",), "lm_head.weight")
    assert "constant factor of -3" in " ".join(found.notes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_half_a_backward_pass_is_placed_just_below_it(torch, model, dtype):
    original = redkey.from_transformers(copy.deepcopy(model), max_length=32)
    model.to(getattr(torch, dtype))
    assert result(learner(model, against=original), "gradients.original").verdict == "pass"
    report = redkey.check(learner(without_its_term(model), against=original), claims="gradients")
    [failure] = [each for each in report.results if each.verdict.broken]
    assert "layers.0." in failure.module


@pytest.mark.parametrize(("spoil", "verdict"), [(str, "pass"), (without_its_term, "fail")])
def test_a_gpus_dropout_is_no_wrong_gradient(torch, model, monkeypatch, spoil, verdict):
    def dropout(module, inputs, output):
        kept = torch.randint(5, output.shape) > 0
        return output * (kept.flip(-1) if output.dtype == torch.float64 else kept) / 0.8

    def loss(ids, labels):
        with model.model.norm.register_forward_hook(dropout):
            return model(ids, labels=labels).loss

    spoil(model)
    monkeypatch.setattr(slopes, "device_type", lambda forward: "cuda")
    assert result(learner(model, loss=loss), "gradients.derivative").verdict == verdict


def test_a_fused_loss_that_overwrites_what_it_saved_fails(torch, model):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, logits, labels):
            context.save_for_backward(logits, labels)
            loss = torch.nn.functional.cross_entropy(logits, labels)
            logits.data.copy_(logits.softmax(-1))
            return loss

        @staticmethod
        def backward(context, of_loss):
            logits, labels = context.saved_tensors
            right = torch.nn.functional.one_hot(labels, logits.shape[1])
            return of_loss * (logits.softmax(-1) - right) / len(labels), None

    def loss(ids, labels):
        scored = labels[:, 1:] != -100
        return Fused.apply(model(ids).logits[:, :-1][scored], labels[:, 1:][scored])

    assert result(learner(model, loss=loss), "gradients.derivative").verdict == "fail"


@pytest.mark.parametrize("clears", ["first", "last", "never"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_optimiser_gets_this_batch_alone(torch, model, clears, by_hand):
    optimiser = torch.optim.AdamW(model.parameters())
    before = copy.deepcopy(model.state_dict())

    def train(ids, labels):
        if clears == "first":
            model.zero_grad()
        model(ids, labels=labels).loss.backward()
        for weight in model.parameters() if by_hand else ():
            weight.data -= 0.01 * weight.grad
        if not by_hand:
            optimiser.step()
        if clears == "last":
            model.zero_grad()

    found = result(learner(model, train=train), "step.gradient")
    assert (found.verdict, found.causes) == (
        ("fail", ("step.stale",)) if clears == "never" else ("pass", ())
    )
    assert all(torch.equal(before[name], now) for name, now in model.state_dict().items())
    assert not optimiser.state


@pytest.mark.parametrize(("second_from", "verdict"), [(3, "pass"), (2, "fail")])
def test_two_optimisers_share_no_weight(torch, model, second_from, verdict):
    class Nested(torch.optim.SGD):
        def step(self):
            super().step()

    weights = list(model.parameters())
    optimisers = torch.optim.SGD(weights[:3], 0.01), Nested(weights[second_from:], 0.01)

    def train(ids, labels):
        model.zero_grad()
        model(ids, labels=labels).loss.backward()
        for optimiser in optimisers:
            optimiser.step()

    assert result(learner(model, train=train), "step.moves").verdict == verdict


def test_a_teacher_is_not_blamed_for_having_no_gradient(torch, model):
    teacher = without_its_term(copy.deepcopy(model))
    teacher.lm_head.weight.data.normal_()
    optimiser = torch.optim.AdamW(model.parameters())

    def train(ids, labels):
        with torch.no_grad():
            target = teacher(ids).logits.softmax(-1)
        output = model(ids, labels=labels)
        optimiser.zero_grad()
        (output.loss - 0.1 * (target * output.logits.log_softmax(-1)).sum(-1).mean()).backward()
        optimiser.step()

    report = redkey.check(learner(model, train=train), claims="step", profile="quick")
    assert report.ok, str(report)
    assert [r.variant for r in report.results if r.variant] == ["own_loss"]


def test_a_checkpoint_serves_as_the_original(model, tmp_path):
    model.save_pretrained(tmp_path)
    subject = learner(without_its_term(model))
    report = redkey.check(subject, against=f"hf:{tmp_path}", claims="gradients.original")
    assert [r.module for r in report.results if r.verdict.broken] == [
        "model.layers.0.mlp.down_proj.weight"
    ]
