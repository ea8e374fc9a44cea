"""The suite, measured on its own catalogue: what it catches, and what it wrongly accuses."""

from collections.abc import Generator, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import TypedDict

from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.processes.pool import in_parallel
from redkey_properties.selftest.catalogue import Specimen, specimens
from redkey_properties.selftest.usual_tests import usual_tests_fail
from redkey_properties.subjects.models import Model
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import UsageError, suggest
from redkey_spec.results import Run, Verdict


class Judgement(TypedDict):
    """One specimen under one seed: a record of the table "power"."""

    specimen: str
    description: str
    breaks: str  # empty for an honest specimen
    seed: int
    failed: str  # claim ids, separated by spaces
    inconclusive: str
    right: bool
    mistake: str  # why it is not right
    baseline_caught: bool | None  # None where the usual tests have nothing to say


def choose(patterns: Iterable[str] = (), honest: bool = False) -> list[Specimen]:
    """The specimens whose name, claim or topic matches a pattern. No pattern chooses them all."""
    listed = [specimen for specimen in specimens() if not (honest and specimen.breaks)]
    labels = {s.name: {s.name, s.breaks, _topic(s.breaks)} - {""} for s in listed}
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {name for name in labels if any(fnmatchcase(x, pattern) for x in labels[name])}
        if not matches:
            near = get_close_matches(pattern, set().union(*labels.values()))
            advice = suggest(pattern, near) if near else "Give a name, a claim or a topic."
            what = "honest specimen" if honest else "specimen"
            raise UsageError(f"No {what} matches {pattern!r}. {advice}")
        chosen |= matches
    return [specimen for specimen in listed if specimen.name in chosen or not chosen]


def judge(specimen: Specimen, options: Options) -> Judgement:
    """Try every claim on the specimen, and hold the verdicts against what is known of it."""
    subject = specimen.build()
    run = Run(results=tuple(SubjectRun(subject, options, specimen.name).run()))
    mistake = _mistake(specimen, run)
    # The usual tests read an output for each token. Some faults keep state.
    is_usual = isinstance(subject, Model) and not subject.IS_POOLED
    unused = specimen.build() if is_usual else None
    return Judgement(
        specimen=specimen.name,
        description=specimen.description,
        breaks=specimen.breaks,
        seed=options.seed,
        failed=" ".join(r.claim for r in run.results if r.verdict.broken),
        inconclusive=" ".join(r.claim for r in run.results if r.verdict is Verdict.INCONCLUSIVE),
        right=not mistake,
        mistake=mistake,
        baseline_caught=(
            usual_tests_fail(unused, options.seed) if isinstance(unused, Model) else None
        ),
    )


def _mistake(specimen: Specimen, run: Run) -> str:
    verdicts = {result.claim: result.verdict for result in run.results}
    if specimen.breaks and verdicts.get(specimen.breaks) is not Verdict.FAIL:
        return f"missed: {specimen.breaks} is {verdicts.get(specimen.breaks, 'not tried')}"
    allowed = {_topic(specimen.breaks), *specimen.also}
    for result in run.results:
        if result.verdict.broken and result.topic not in allowed:
            kind = "wrong topic" if specimen.breaks else "false alarm"
            return f"{kind}: {result.claim}: {result.message}"
    return "" if specimen.breaks else run.objection


def _topic(claim: str) -> str:
    return claim.partition(".")[0]


def untripped(judgements: Iterable[Judgement]) -> list[str]:
    """The claims that failed on no fault, and so are not known to be able to."""
    tripped = {claim for j in judgements if j["breaks"] for claim in j["failed"].split()}
    return [claim for claim in CLAIMS if claim not in tripped]


def measure(
    chosen: list[Specimen], seeds: Iterable[int], profile: str, jobs: int | None = None
) -> Generator[Judgement, None, None]:
    """Judge each specimen under each seed, in `jobs` processes."""
    runs = [(specimen.name, Options(seed, profile)) for seed in seeds for specimen in chosen]
    return in_parallel([partial(_judge_by_name, *run) for run in runs], jobs)


def _judge_by_name(name: str, options: Options) -> Judgement:
    """Builders are closures and don't pickle, so a worker looks its specimen up."""
    return judge(next(specimen for specimen in specimens() if specimen.name == name), options)
