"""Works out the keys that format 1 has gained, for a file that was saved without them."""

import shlex
from dataclasses import replace
from functools import lru_cache
from typing import Any

from redkey_spec.results import Result, Run, Verdict

# How redkey 0.1.0 began the command that repeats a result, and the message of a slip.
_COMMAND = "redkey check "
_SLIP = "A slip in the adapter"


def migrated(run: Run, document: dict[str, Any]) -> Run:
    """`run`, as it was read from `document`, with what that leaves out."""
    results = tuple(map(_migrated_result, run.results, document["results"]))
    untried = run.untried if "untried" in document else _with_only_skips(results)
    return replace(run, results=results, untried=untried)


def _with_only_skips(results: tuple[Result, ...]) -> tuple[str, ...]:
    tried = {result.subject for result in results if result.verdict is not Verdict.SKIPPED}
    return tuple(dict.fromkeys(r.subject for r in results if r.subject not in tried))


def _migrated_result(result: Result, stored: dict[str, Any]) -> Result:
    if "is_slip" not in stored and result.verdict.broken and result.message.startswith(_SLIP):
        result = replace(result, is_slip=True)
    command = result.again.partition(f" --claim {result.claim} ")[0]
    if "target" not in stored and (named := _targets(command)):
        # There are several if a known failure refers to another target. Its row had this name.
        result = replace(result, target=named[0] if len(named) == 1 else result.subject)
    return result


@lru_cache(maxsize=64)  # a subject's results come together, and shlex is slow
def _targets(command: str) -> list[str]:
    try:
        return shlex.split(command.removeprefix(_COMMAND)) if command.startswith(_COMMAND) else []
    except ValueError:  # a saved run may hold anything
        return []
