"""An encoder-decoder whose first target token is fixed."""

from dataclasses import replace

import pytest

from redkey_impl.models import Bart
from redkey_properties.engine.options import Options
from redkey_properties.engine.registry import procedures_for
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.rounding import Bfloat16
from redkey_properties.selftest.catalogue.models import fixed_start
from redkey_properties.selftest.catalogue.models.kit import scaled, tiny, to_subject, with_forward
from redkey_spec.claims import causal
from redkey_spec.errors import UsageError

QUICK = Options(profile="quick")


@pytest.mark.slow
@pytest.mark.parametrize(("ops", "precision"), [(None, None), (Bfloat16(), "bfloat16")])
def test_every_target_begins_with_the_start_token(ops, precision):
    model, firsts = tiny(Bart, ops), set()

    def forward(source, target, source_keep=None, keep=None, positions=None):
        firsts.update(target[:, 0].tolist())
        return model.forward(source, target, source_keep, keep, positions)

    def step(source, ids, state):
        firsts.update(() if state else ids[:, 0].tolist())
        return model.step(source, ids, state)

    subject = to_subject(model, forward=forward, step=step, fixed_start=True, precision=precision)
    run = SubjectRun(subject, QUICK)
    verdicts = {claim.id: run.result(claim).verdict for claim in procedures_for(subject)}
    assert firsts == {model.config.start_id}
    assert [claim for claim, verdict in verdicts.items() if verdict.broken] == []
    assert verdicts["causal.reads_past"] == verdicts["positions.order"] == "pass"


@pytest.mark.slow
def test_an_ignored_first_token_fails_unless_it_is_declared():
    subject = fixed_start.first_token_fixed()
    assert SubjectRun(subject, QUICK).result(causal.reads_past).verdict == "pass"
    undeclared = replace(subject, fixed_start=False)
    assert SubjectRun(undeclared, QUICK).result(causal.reads_past).verdict == "fail"


@pytest.mark.slow
def test_coarse_numbers_and_a_fixed_start_do_not_hide_a_decoder_without_a_past():
    model = scaled(tiny(Bart, Bfloat16()), "decoder.*.attention.output.weight", 0)
    subject = with_forward(model, model.forward, fixed_start=True, precision="bfloat16")
    assert SubjectRun(subject, QUICK).result(causal.reads_past).verdict == "fail"


@pytest.mark.parametrize(
    ("facts", "complaint"),
    [({"start_id": None}, "needs start_id"), ({"fixed_start": "yes"}, "True or False")],
)
def test_a_senseless_declaration_is_refused(facts, complaint):
    with pytest.raises(UsageError, match=complaint):
        replace(fixed_start.first_token_fixed(), **facts)
