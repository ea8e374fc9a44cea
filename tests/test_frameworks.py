"""torch modules and JAX functions as subjects, by way of their examples."""

import runpy
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import redkey
from redkey_spec.errors import Caution

pytestmark = pytest.mark.peer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def bert(torch):
    with torch.random.fork_rng():
        return runpy.run_path(str(EXAMPLES / "torch_module.py"))["subject"]


def verdicts(subject, claims=()):
    report = redkey.check(subject, claims=claims, profile="quick")
    return {result.claim: result.verdict for result in report.results}


def test_a_torch_module_conforms_as_it_is(bert):
    with warnings.catch_warnings(action="error", category=Caution):
        found = verdicts(bert)
    assert set(found.values()) == {"pass", "skipped"}
    assert found["padding.alone"] == "pass"


class Holder:
    def __init__(self, model):
        self.model = model

    def run(self, ids, keep):
        return self.model(ids, keep)


WRAPPERS = {
    "module": lambda model: model,
    "method": lambda model: model.forward,
    "lambda": lambda model: lambda ids, keep: model(ids, keep),
    "partial": lambda model: partial(lambda model, ids, keep: model(ids, keep), model),
    "attribute": lambda model: Holder(model).run,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_mode_is_warned_of(bert, wrapper):
    subject = replace(bert, forward=WRAPPERS[wrapper](bert.forward.train()))
    with pytest.warns(Caution, match=r"Call \.eval\(\)"):
        assert verdicts(subject, "determinism.repeats") == {"determinism.repeats": "fail"}


@pytest.mark.parametrize(("hidden", "verdict"), [(-np.inf, "pass"), (-1e9, "pass"), (1, "fail")])
def test_torchs_fast_path_hides_no_leak_of_training(torch, hidden, verdict):
    table = torch.nn.Embedding(9, 8).eval()
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()

    def forward(ids):
        return layer(table(ids), torch.full((ids.shape[1],) * 2, float(hidden)).triu(1))

    subject = redkey.Decoder(forward, vocab_size=9, max_length=8, arrays="torch")
    assert verdicts(subject, "determinism.repeats") == {"determinism.repeats": verdict}
    assert torch.backends.mha.get_fastpath_enabled()


def test_inputs_go_to_the_modules_device_and_no_gradient_is_recorded(torch):
    seen = set()

    class Elsewhere(torch.nn.Linear):
        def forward(self, ids, keep):
            seen.add((ids.device.type, keep.device.type, keep.dtype, torch.is_grad_enabled()))
            return torch.zeros(*ids.shape, 2)

    module = Elsewhere(1, 1, device="meta").eval()  # a second device that every machine has
    verdicts(redkey.Encoder(module, vocab_size=9, max_length=8, arrays="torch"), "output.shape")
    assert seen == {("meta", "meta", torch.bool, False)}
    assert torch.is_grad_enabled()


@pytest.mark.slow
def test_the_jax_example_is_causal_and_is_handed_jax_arrays():
    jax = pytest.importorskip("jax")
    subject = runpy.run_path(str(EXAMPLES / "jax_gpt.py"))["subject"]

    def forward(ids):
        assert isinstance(ids, jax.Array)
        return subject.forward(ids)

    short = replace(subject, forward=forward, max_length=4)  # each new shape is compiled
    assert verdicts(short, "causal.no_future") == {"causal.no_future": "pass"}
    backwards = replace(short, forward=lambda ids: np.array(forward(ids))[:, ::-1])
    assert verdicts(backwards, "causal.no_future") == {"causal.no_future": "fail"}
