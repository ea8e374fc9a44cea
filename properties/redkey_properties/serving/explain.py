"""Where along a text a server departs from its original, and which known mistake does that."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.diagnose import diagnose
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.noise import Noise, size
from redkey_properties.floats.quality import log_softmax
from redkey_properties.ports.causes.table import Fault, Part
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint, InputShape
from redkey_properties.ports.diagnosis.departure import Departure
from redkey_properties.ports.harness.comparison import Comparison, OracleOutput
from redkey_properties.ports.oracles.behind import oracle_behind
from redkey_properties.serving import causes
from redkey_properties.serving.caller import Case, ServerCaller, first_tokens, usual_cases
from redkey_properties.serving.noise import typical_gap
from redkey_properties.serving.quality import quality_of
from redkey_properties.serving.rescoring import Rescored
from redkey_spec.evidence import Gaps
from redkey_spec.precision import ALLOWANCE

_HALVINGS = 4  # of the stretch in which the departure starts
_WRITTEN = 4  # tokens, at each place that is looked at


def of_a_departure(caller: ServerCaller, case: Case | None, failure: Finding) -> Finding:
    _, precision, may_have_few_bits = caller.yardstick
    if case and case.is_chat and not caller.chats:
        failure = failure.plus(note="Plain prompts agree, so look at how chats are read.")
    elif case and caller.has_numbers:
        failure = _of_other_numbers(caller, case, failure)
    else:
        failure = _of_other_tokens(caller, case, failure)
    if failure.causes or caller.subject.precision or caller.subject.max_kl:
        return failure
    if may_have_few_bits:
        advice = "Gross faults can hide in that. Say what loss you accept with `max_kl=`."
        return inconclusive(f"{precision} {caller.trial.cached(quality_of)} {advice}")
    advice = "If it is coarser than that, declare `precision=` or `max_kl=`."
    return failure.plus(note=f"{precision} {advice}" if precision else "")


def _of_other_numbers(caller: ServerCaller, case: Case, failure: Finding) -> Finding:
    row = caller.rescored(case)
    words, gaps, start = _along_the_text(caller, len(row.prompt) + len(row.written))
    failure = failure.plus(gaps, note=words)
    if start is None:
        return failure
    rows = (caller.rescored(Case(start + start // 4 + 12, 16, draw)) for draw in range(6))
    telling = next((row for row in rows if len(row.written) >= _WRITTEN), None)
    return _searched(caller, telling, failure) if telling else failure


def _of_other_tokens(caller: ServerCaller, case: Case | None, failure: Finding) -> Finding:
    pieces, bound, choices = caller.original.pieces, caller.yardstick.noise.bound, []
    for row in map(caller.rescored, filter(None, [case, *usual_cases(caller)])):
        for at in np.flatnonzero(row.behind > bound):
            before = "".join(pieces[n] for n in (*row.prompt, *row.written[:at]))
            choices.append(causes.Choice(pieces[row.logprobs[at].argmax()], before))
    if (named := diagnose(failure, [causes.PENALTY], choices)).causes:
        return named
    if case and case.text is None:
        length = len(caller.rescored(case).prompt)
        failure = failure.plus(note=f"The prompt has {length:,} tokens.")
    return failure.plus(note="With `logprobs` from the server, the cause would be searched for.")


def _along_the_text(caller: ServerCaller, longest: int) -> tuple[str, Gaps, int | None]:
    """A server gives numbers only for what it writes, so each place takes a prompt of its own."""
    bound, gaps = caller.yardstick.noise.bound, {1: typical_gap(first_tokens(caller))}

    def departs(length: int) -> bool:
        row = caller.rescored(Case(length, _WRITTEN, draw=length))
        gaps[length] = (
            typical_gap([row]) if row.written else float(row.behind_with_the_next.max(initial=0))
        )
        return gaps[length] > bound

    # A short row may depart only now and then, so one that is a little longer is tried too.
    ladder = [
        *(n for n in (4, 16, 64, 256, 1024, 4096, 16384) if n < longest),
        longest,
        longest + 40,
    ]
    start = 1 if gaps[1] > bound else next(filter(departs, ladder), None)
    if start is not None and start > 16:
        sound = max(length for length in gaps if length < start)
        for _ in range(_HALVINGS):
            middle = (sound + start) // 2
            sound, start = (sound, middle) if departs(middle) else (middle, start)
    places = sorted(gaps)
    first = None if start is None else places.index(start)
    table = Gaps(
        "position", [*map(str, places)], [gaps[n] for n in places], [bound] * len(gaps), first
    )
    if start is None:
        return "Most tokens agree, at any length: it departs at single ones.", table, None
    where = "at the first token" if start == 1 else f"at about position {start:,}"
    return f"The departure starts {where}.", table, start


@dataclass(frozen=True, eq=False)
class _Listed(OracleOutput):
    """The oracle's log-probabilities of just the tokens that the server lists, as one output."""

    row: Rescored = field(kw_only=True)

    def read(self, outputs: Array) -> Array:
        listed = self.row.at_the_listed(log_softmax(outputs[len(self.row.prompt) - 1 :]))
        return np.asarray(listed[~np.isnan(self.row.values)][None], np.float64)

    def rounded(self, precision: str, faults: Sequence[Fault] = ()) -> Array:
        """A server is never finer than float32, which is several times as fast as float64."""
        return super().rounded(precision or "float32", faults)

    @property
    def rows(self) -> Array:
        return np.zeros(1, np.int64)


def _searched(caller: ServerCaller, row: Rescored, failure: Finding) -> Finding:
    original, noise = caller.original, caller.yardstick.noise
    if not (original.emulation and (oracle := oracle_behind(original.model))):
        return failure
    checkpoint = DesignedCheckpoint("original", "its own weights", oracle, 0, InputShape(bare=True))
    expected = _Listed(checkpoint, {"ids": np.array([[*row.prompt, *row.written]])}, True, row=row)
    values = row.values[~np.isnan(row.values)][None]
    # The yardstick is of the tokens that round most, so here it leaves some room.
    relative = Noise.stated(noise.precision, noise.bound / size(expected.exact))
    departure = Departure([Comparison(expected, values, relative)])
    runs = departure.affordable_runs(caller.trial)
    # What leaves a single token alone lies in how tokens read each other.
    spares_the_first = typical_gap(first_tokens(caller)) <= noise.bound / ALLOWANCE
    for parts in ([Part.POSITION], [Part.ATTENTION]) if spares_the_first else ([],):
        if not departure.found:
            failure = departure.searched(failure, runs - departure.runs, parts)
    return failure.plus(note=departure.words)
