"""How a run is split into parts that need nothing of each other, and joined again."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from redkey.api.candidates import (
    Entry,
    Loaded,
    NothingLoaded,
    names_in_one_run,
    report_misfits,
    why_stopped,
)
from redkey.api.request import Request
from redkey.targets.loading import source_of
from redkey_properties.reference.subjects import BUILDERS
from redkey_reports.report import Report
from redkey_spec.errors import UsageError
from redkey_spec.results import UNFINISHED, Result


@dataclass(frozen=True)
class Portion:
    """The targets that share one import, or else one builder of the reference's subjects."""

    targets: tuple[str, ...] = ()
    builder: int | None = None


def split(request: Request, targets: Sequence[str]) -> list[Portion]:
    if _ties_together(request, targets):
        return [Portion(tuple(targets))]
    if not targets:
        return [Portion(builder=index) for index in range(len(BUILDERS))]
    sources = dict.fromkeys(map(source_of, targets))
    return [Portion(tuple(t for t in targets if source_of(t) == source)) for source in sources]


def _ties_together(request: Request, targets: Sequence[str]) -> bool:
    """Whether it takes all subjects to tell which claim a pattern means, or whom a heading."""
    try:
        with warnings.catch_warnings(action="ignore"):  # a worker gives them
            expected = request.expected(own=())
    except UsageError:
        return True
    return any(heading and not heading.startswith(tuple(targets)) for heading, _ in expected)


@dataclass(frozen=True)
class Refused:
    """Wrong use that showed only once a part had loaded. The other parts go on."""

    why: str


@dataclass
class Gathered:
    """What the parts have given so far. It reads as if one worker had run them all in order."""

    targets: Sequence[str]
    parts: Sequence[Portion]
    loaded: dict[int, Loaded] = field(default_factory=dict)  # by the part's number
    settled: dict[tuple[int, str], list[Result]] = field(default_factory=dict)  # and subject
    refused: dict[int, str] = field(default_factory=dict)

    def add(self, part: int, event: Loaded | Refused | Result) -> None:
        if isinstance(event, Loaded):
            self.loaded[part] = event
        elif isinstance(event, Refused):
            self.refused[part] = event.why
        else:
            self.settled.setdefault((part, event.subject), []).append(event)

    @property
    def unloaded(self) -> dict[str, str]:
        causes = {t: cause for part in self.loaded.values() for t, cause in part.unloaded.items()}
        for part, why in self.refused.items():
            causes = {t: f"Can't load {t}: {why}" for t in self._unfinished(part)} | causes
        return {target: causes[target] for target in self.targets if target in causes}

    @property
    def unfinished(self) -> list[str]:
        """The targets that have claims still due, or have not been reached."""
        due = (target for part in range(len(self.parts)) for target in self._unfinished(part))
        return [target for target in due if target not in self.unloaded]

    def _unfinished(self, part: int) -> list[str]:
        if part not in self.loaded:
            return list(self.parts[part].targets)
        return [
            entry.identity.target
            for entry in self.loaded[part].entries
            if {*entry.claims} - {r.claim for r in self.settled.get((part, entry.name), [])}
            if entry.identity.target
        ]

    def review(self) -> None:
        """Once every part has loaded, raise or warn of what concerns them all."""
        causes = set(self.refused.values())
        if len(self.refused) == len(self.parts) and len(causes) == 1:  # as a bad plugin is
            raise UsageError(causes.pop())
        report_misfits([*self.loaded.values()], self.unloaded)

    def results(self) -> dict[str, list[Result]]:
        """By subject. A part knew only its own subjects, so their names are chosen anew."""

        def position(item: tuple[int, Entry]) -> int:
            part, entry = item
            return self.targets.index(entry.identity.target or "") if self.targets else part

        entries = [(part, e) for part, loaded in self.loaded.items() for e in loaded.entries]
        entries.sort(key=position)
        names = names_in_one_run([entry for _, entry in entries])
        results = {}
        for name, (part, entry) in zip(names, entries, strict=True):
            settled = self.settled.get((part, entry.name), [])
            results[name] = [replace(result, subject=name) for result in settled]
        return results

    def report(self, request: Request, ending: BaseException | None) -> Report:
        """The run so far. `ending` is what cut it short."""
        by_subject = self.results()
        finished, results = [] if ending else list(by_subject), chain(*by_subject.values())
        entries = [entry for part in sorted(self.loaded) for entry in self.loaded[part].entries]
        if ending is None or isinstance(ending, NothingLoaded):
            return request.report(finished, results, entries, unloaded=self.unloaded)
        unloaded = self.unloaded | dict.fromkeys(self.unfinished, UNFINISHED)
        stopped = why_stopped(ending)
        return request.report(
            finished, results, entries, unloaded=unloaded, complete=False, stopped=stopped
        )
