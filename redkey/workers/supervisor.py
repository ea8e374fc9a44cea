"""Runs a part in a worker, and goes on in another when a subject hangs or kills that."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from redkey.api.candidates import Entry, Loaded
from redkey.workers.checker import Importing, Order, Trying, loading_limit
from redkey.workers.parts import Portion, Refused
from redkey_properties.engine.tracebacks import users_part_of_dump
from redkey_properties.processes.serving import Done
from redkey_properties.processes.worker import HUNG, Lost, Worker
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import Caution, UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Verdict

_STRIKES = 3  # each costs a timeout and a reload, so a subject gets no more

Event = Loaded | Refused | Result | Caution


def supervise(worker: Worker, part: Portion, timeout: float) -> Iterator[Event]:
    """What was loaded, and then one result for each subject and claim."""
    progress, limit = _Progress(timeout), loading_limit("", timeout)
    while not progress.finished:
        worker.start(limit)
        progress.doing = Importing("")
        try:
            order = Order(part, progress.known, progress.unloaded)
            yield from filter(progress.record, worker.run(order, limit))
        except Lost as lost:
            yield from filter(progress.record, progress.losses(lost))
    if progress.loaded and progress.loaded.large:
        worker.dismiss()  # libraries keep caches, so only the worker's end frees it for certain


@dataclass
class _Progress:
    """What outlasts a worker, of one part."""

    timeout: float
    doing: Importing | Trying = field(default_factory=Trying)
    loaded: Loaded | None = None
    unloaded: dict[str, str] = field(default_factory=dict)
    known: list[Result] = field(default_factory=list)
    due: dict[tuple[str, str], Entry] = field(default_factory=dict)  # by subject and claim
    strikes: Counter[str] = field(default_factory=Counter)

    def record(self, event: Event | Importing | Trying | Done) -> bool:
        """Whether it is news: a second worker must load the same subjects as the first."""
        if isinstance(event, Importing | Trying | Loaded):
            self.doing = Trying() if isinstance(event, Loaded) else event
        if isinstance(event, Loaded) and self.loaded:
            if event.entries != self.loaded.entries:
                causes = "\n".join(event.unloaded.values())
                raise UsageError(f"A second load gave other subjects.\n{causes}".strip())
            return False
        if isinstance(event, Loaded):
            self.loaded, self.unloaded = event, event.unloaded
            self.due = {(e.name, claim): e for e in event.entries for claim in e.claims}
        elif isinstance(event, Result):
            self.known.append(event)
            self.due.pop((event.subject, event.claim), None)
        return isinstance(event, Event)

    @property
    def finished(self) -> bool:
        return self.loaded is not None and not self.due

    def losses(self, lost: Lost) -> list[Result]:
        """The error, and if the subject is given up, its remaining claims."""
        if self.finished:  # it was lost after its last result
            return []
        how, output = lost.how, users_part_of_dump(lost.output)
        if isinstance(self.doing, Importing):
            target = self.doing.target
            if how == HUNG:
                how = f"did not end within {loading_limit(target, self.timeout):g} s"
            message = f"Loading {target or 'the subjects'} {how}.\n{output}".strip()
            if self.loaded or not target:
                raise UsageError(message) from None
            self.unloaded[target] = message
            return []
        if how == HUNG:
            how = f"did not return within {self.timeout:g} s (see --timeout)"
        entry = next(iter(self.due.values()))
        name = entry.name
        waiting = [claim for subject, claim in self.due if subject == name]
        claim = self.doing.claim or waiting[0]  # it may be one that the selected claims rest on
        evidence = (Text(output),) if output else ()
        who = "The subject" if claim in CLAIMS else "The claim or its subject"
        losses = [Result(name, claim, Verdict.ERROR, f"{who} {how}.", evidence=evidence)]
        self.strikes[name] += 1
        if self.strikes[name] >= _STRIKES:
            why = "Not tried: the subject kept hanging or crashing."
            losses += [Result(name, c, Verdict.INCONCLUSIVE, why) for c in waiting if c != claim]
        return [entry.finish(result) for result in losses]
