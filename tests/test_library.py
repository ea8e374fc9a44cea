import os
import random
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest

import redkey
from redkey_impl.models import tiny_model
from redkey_properties.reference.models import as_subject


def test_every_public_name_loads():
    assert all(getattr(redkey, name) for name in redkey.__all__)


def test_a_failure_is_shrunk_and_has_the_promised_fields(toy_code):
    report = redkey.check(toy_code["leaky"])
    (failure,) = [result for result in report.results if result.verdict == "fail"]
    assert (failure.subject, failure.claim) == ("leaky", "causal.no_future")
    assert len(failure.evidence[0].rows["ids"]) == 2
    assert failure.evidence[1].measured == ["##", "##"]
    assert not report.ok
    assert len(report.to_frame()) == len(report.results)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["good", "leaky"])
def test_a_claim_gives_the_same_result_alone(toy_code, name):
    together = redkey.check(toy_code[name], seed=3, profile="quick").results
    for result in together:
        alone = redkey.check(toy_code[name], seed=3, profile="quick", claims=result.claim)
        *beneath, selected = alone.results
        assert selected == result
        assert all(below.verdict.broken and below in together for below in beneath)


def test_an_error_is_reported_once_whichever_claims_are_selected(toy_code):
    subject = toy_code["decoder"](lambda ids: 1 / 0)
    for claims in ((), "causal"):
        results = redkey.check(subject, claims=claims).results
        assert [result.claim for result in results if result.verdict == "error"] == ["output.shape"]


def test_a_first_call_that_rounds_otherwise_is_no_alarm(toy_code):
    errors = iter([5e-5])
    subject = toy_code["decoder"](lambda ids: toy_code["toy"](ids) + next(errors, 0))
    assert redkey.check(subject).ok


def test_generate_may_call_the_source_s_mask_keep():
    model = tiny_model("t5")
    subject = as_subject(
        model,
        forward=lambda source, target, source_keep=None: model.forward(source, target, source_keep),
        generate=lambda source, count, keep=None: model.generate(source, count, keep),
        step=None,
    )
    assert redkey.check(subject, claims="generation.batch", profile="quick").ok


def test_rounding_between_calls_does_not_pass_for_reading_segments():
    model, rng = tiny_model("bert"), np.random.default_rng(0)

    def forward(ids, segments):
        outputs = model.forward(ids)
        return outputs * (1 + 2e-7 * rng.standard_normal(outputs.shape, np.float32))

    report = redkey.check(as_subject(model, forward=forward, pad_id=None), claims="segments")
    assert report.results[0].verdict == "fail"


def test_the_seed_chooses_the_inputs(toy_code):
    def inputs(seed):
        seen = []
        subject = toy_code["decoder"](lambda ids: seen.append(ids.tolist()) or toy_code["toy"](ids))
        redkey.check(subject, seed=seed, claims="output.shape", profile="quick")
        return seen

    assert inputs(0) == inputs(0) != inputs(1)


def test_output_and_determinism_alone_are_not_ok(toy_code):
    report = redkey.check(toy_code["good"], claims=["output", "determinism"])
    assert {result.verdict for result in report.results} == {"pass"}
    assert not report.ok


def test_subjects_of_one_name_are_told_apart(toy_code):
    report = redkey.check([toy_code["good"]] * 3, claims="output.shape")
    assert [result.subject for result in report.results] == ["good", "good #2", "good #3"]


def test_the_caller_is_left_as_it_was(toy_code, tmp_path, monkeypatch):
    def meddling(ids):
        random.seed(1)
        np.random.seed(1)
        os.chdir("/")
        return toy_code["toy"](ids)

    monkeypatch.chdir(tmp_path)
    before = random.getstate(), np.random.get_state()[1].tolist(), repr(hypothesis.settings())
    assert redkey.check(toy_code["decoder"](meddling)).ok
    after = random.getstate(), np.random.get_state()[1].tolist(), repr(hypothesis.settings())
    assert after == before
    assert Path.cwd() == tmp_path
    assert not list(tmp_path.iterdir())


def test_huge_limits_bound_the_size_of_every_call(toy_code):
    sizes = []

    def forward(ids):
        sizes.append(ids.size)
        return toy_code["toy"](ids % 20) + np.sin(ids)[..., None]

    redkey.check(redkey.Decoder(forward, vocab_size=256_000, max_length=1_000_000))
    assert 1024 < max(sizes) <= 8200


def test_importing_redkey_and_its_plugin_loads_nothing_heavy():
    code = "import sys, redkey.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "hypothesis", "pandas", "redkey_spec", "typer"} & set(loaded)


@pytest.mark.slow
def test_the_command_leaves_hypothesis_to_its_workers():
    code = "import sys, redkey.workers.jobs; sys.exit('hypothesis' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_subjects_that_a_file_holds_only_in_a_dict_are_not_left_out_in_silence(project):
    file = project("both = [good, leaky]\nothers = {'hidden': decoder(toy)}") / "model.py"
    with pytest.warns(UserWarning, match="model.py") as caught:
        redkey.check(file, claims="output.shape", profile="quick")
    assert ["`others`" in str(warning.message) for warning in caught] == [True]
