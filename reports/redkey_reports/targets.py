"""A run of several targets, such as a class's submissions, split into a run for each."""

from dataclasses import replace

from redkey_spec.evidence import Text
from redkey_spec.results import UNFINISHED, Result, Run


def by_target(run: Run) -> dict[str, Run]:
    """What each target would get if checked alone, by name. Empty unless there are several."""
    targets = {result.target for result in run.results if result.target} | {*run.unloaded}
    if len(targets) < 2:
        return {}
    results: dict[str, list[Result]] = {target: [] for target in run.unloaded}
    for result in run.results:
        results.setdefault(result.target or result.subject, []).append(result)
    # A subject that no chosen claim applies to has no result, so only its name tells its target.
    for name in {*run.untried} - {result.subject for result in run.results}:
        if not any(name.startswith(f"{t}:") or f"({t}:" in name for t in targets):
            results.setdefault(name, [])
    # Where the unfinished targets are named, an interruption does not concern the others.
    complete = run.complete or UNFINISHED in run.unloaded.values()
    return {
        name: replace(
            run,
            results=tuple(own),
            complete=complete,
            unloaded={name: run.unloaded[name]} if name in run.unloaded else {},
        )
        for name, own in sorted(results.items())
    }


def ok_or_not(run: Run) -> str:
    return "OK" if run.ok else "NOT OK"


def broken_claims(run: Run) -> list[str]:
    return list(dict.fromkeys(result.claim for result in run.results if result.alarming))


def cause(run: Run) -> str:
    """In one line, why a target's run is not OK: the first thing to mend."""
    for target, why in run.unloaded.items():
        said = run.stopped if why == UNFINISHED and run.stopped else why
        return said.partition("\n")[0].removeprefix(f"Can't load {target}: ")
    first = next((result for result in run.results if result.alarming), None)
    if first is None:
        return run.objection
    mends = [item.text for item in first.evidence if first.is_slip and isinstance(item, Text)]
    return " ".join([first.message.partition("\n")[0], *mends])
