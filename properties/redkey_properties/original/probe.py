"""The probe that holds a model against its original."""

from dataclasses import replace
from typing import Any

from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.engine.zeros import Zeros
from redkey_properties.models.harness import stepping
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.counterexample import find_counterexample
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.noise import order_effect
from redkey_properties.models.harness.search_space import SearchSpace, wide_cases
from redkey_properties.original.departures import DepartureTester
from redkey_properties.original.explain import explained
from redkey_properties.original.noise import Noise
from redkey_properties.original.pair import Pair, blaming_the_original
from redkey_properties.original.tally import Tally
from redkey_properties.original.vocabulary import Vocabulary
from redkey_properties.ports.harness.checkpoint import whole_tiles
from redkey_spec.claims import numerics
from redkey_spec.results import Verdict
from redkey_spec.subjects.models import Model


def _lacks_an_original(model: Model) -> str:
    return "" if model.against else "Name its original: `--against TARGET`, or `against=`."


@probe(numerics.original, Model, needs=_lacks_an_original, as_given=True)
def original(trial: Trial[Model]) -> Finding:
    subject, original = trial.subject, trial.subject.against
    assert original is not None
    ours, theirs = Zeros.of(subject), Zeros.of(original)
    if ours.shapes != theirs.shapes:  # then no values can be given to both
        hidden = f"What lies behind {ours or theirs} was not compared."
        return _covering(_whole_model(trial, subject, original), hidden)
    with ours.filled(), theirs.filled():
        return _whole_model(trial, subject, original)


def _whole_model(trial: Trial[Model], subject: Model, original: Model) -> Finding:
    """A task's head is compared too. `forward` of the one may be that head of the other."""
    pair, heads = Pair(trial, subject, original), (subject.task_head, original.task_head)
    through = _through_head(pair.subject), _through_head(pair.original)
    if any(heads) and not pair.fits and (with_head := Pair(trial, *through)).fits:
        return _outputs(with_head)
    finding = _outputs(pair)
    if not (any(heads) and finding.verdict.held):
        return finding
    if not all(heads):
        owner, other = ("Its", "the original") if heads[0] else ("The original's", "it")
        return _covering(finding, f"{owner} task head was not compared, as {other} has none.")
    return _wrong_head(Pair(trial, *through)) or finding.adding("The task's head agrees too.")


def _through_head(runner: ModelCaller) -> Model:
    model = runner.model
    if model.task_head is None:
        return model
    # A head's few outputs can't show the precision that they were computed in.
    functions: dict[str, Any] = dict.fromkeys(model.extras) | {"forward": model.task_head}
    return replace(model, **functions, precision=runner.precision.name)


def _wrong_head(pair: Pair) -> Finding | None:
    """The body beneath it has been compared in full, so short rows are enough."""
    pair.require_fit()
    noise, space = Noise.of(pair), SearchSpace(("none", *pair.subject.sides))
    tester = DepartureTester(noise, Tally(noise), in_steps=False)
    finding = find_counterexample(pair.subject, space, tester.test)
    if finding.verdict.held:
        return _undecided(noise, "") if noise.usual_bound >= 1 else None
    return finding.plus(note="That is through the task's head. The hidden states beneath it agree.")


def _covering(finding: Finding, left_out: str) -> Finding:
    coverage = f"{finding.coverage} {left_out}".strip()
    return replace(finding, coverage=coverage) if finding.verdict.held else finding


def _outputs(pair: Pair) -> Finding:
    pair.require_fit()
    noise, runner = Noise.of(pair), pair.subject
    tally = Tally(noise)
    tester = DepartureTester(noise, tally, in_steps=False)
    vocabulary = Vocabulary(tester)
    passes = _search(tester, _space_of_passes(pair))
    if passes.verdict is not Verdict.ERROR:  # the search may have met one of several wrong tokens
        passes = vocabulary.check() or passes
    if passes.verdict.broken:
        return passes
    if tally.longest_padded:
        passes = passes.adding(f"Padded rows had up to {tally.longest_padded:,} tokens.")
    if "step" in runner.model.extras:
        tester = DepartureTester(noise, tally, in_steps=True)
        steps = _search(tester, _space_of_steps(runner))
        if steps.verdict is not Verdict.PASS:
            return steps
        route = "In cached steps" if tester.in_chunks else "In cached steps of one token only"
        if tester.in_chunks and not tester.batched_chunks:
            route += ", of one token only in batches"
        passes = passes.adding(f"{route}: {steps.message[0].lower()}{steps.message[1:]}")
    if passes.verdict is not Verdict.PASS:
        return passes
    if noise.usual_bound >= noise.unrelated:
        return _undecided(noise, f" {tally}")
    passes = passes.adding(" ".join(filter(None, (str(tally), _hidden(noise), _unreached(pair)))))
    return _covering(passes, vocabulary.coverage)


def _undecided(noise: Noise, figures: str) -> Finding:
    return inconclusive(
        f"Rounding to {noise.precision.name} may move outputs by {noise.usual_bound:.0e}, as far "
        f"as wholly other tokens do, so any fault could hide in it.{figures} Check a finer build."
    )


def _space_of_passes(pair: Pair) -> SearchSpace:
    runner = pair.subject
    paddings = ("none", *runner.sides)
    # Full blocks of a kernel, and a ragged one with padding, whatever the model's size.
    full = whole_tiles(min(runner.budget.longest, 256 if runner.small else 128)).length
    edges = [
        runner.small_case(max(full, 64)),
        replace(runner.small_case(35, 3), padding=paddings[-1]),
    ]
    if runner.small:  # a mask, or an expert's share, may go wrong only in a batch of long rows
        length = min(runner.budget.longest, 259)
        batch = ModelCase(length, 3, paddings[-1], source=length * runner.has_source)
        edges.append(replace(batch, fewest=length * 3 // 4))
    return SearchSpace(
        paddings,
        prefixes=(False, pair.both_take("prefix")),
        packings=(False, pair.both_take("documents")),
        budget_weight=2.5,
        try_longest=True,
        always_try=(*edges, *wide_cases(runner)),
    )


def _space_of_steps(runner: ModelCaller) -> SearchSpace:
    return SearchSpace(
        ("none", *stepping.stepping_sides(runner)),
        shortest=2,
        try_longest=runner.small,
        always_try=(runner.small_case(66),),  # its steps cross the edge of a block
    )


def _search(tester: DepartureTester, space: SearchSpace) -> Finding:
    return find_counterexample(
        tester.runner, space, tester.test, lambda _, case, found: explained(tester, case, found)
    )


def _hidden(noise: Noise) -> str:
    if not noise.precision.lossy:
        return ""
    with blaming_the_original():
        effect = order_effect(noise.pair.original)
    seen = "which would show" if effect > noise.usual_bound else "so even that would not show"
    return (
        f"A smaller fault can't be resolved. A token out of place moves outputs by {effect:.0e}, "
        f"{seen}. Check a float32 build for the rest."
    )


def _unreached(pair: Pair) -> str:
    """A window that no row crossed could be dropped unseen."""
    original, longest = pair.original.model, pair.subject.budget.longest
    reach = min(filter(None, (original.window, original.chunk)), default=0)
    if not longest <= reach < original.max_length:
        return ""
    return f"No row was longer than the original's window of {reach:,}."
