"""Runs a request in a worker, and replaces the worker when a subject hangs or kills it."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from math import inf
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np

from redkey.cases import Entry
from redkey.child_process import Child
from redkey.isolation.worker import CALLED_AT, READY, Importing, Loaded, Trying
from redkey.request import Request
from redkey_properties.engine.tracebacks import users_part_of_dump
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import Caution, UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Verdict

_STRIKES = 3  # each costs a timeout and a reload, so a subject gets no more
_LEAST_LOADING = 60  # seconds: importing torch from a cold disk may take most of that
_GRACE = 0.5  # lets a user's program time out first: that error shows its stderr

# The worker imports what we would, so it takes over our path before anything else.
_WORKER = """
import pickle, sys
sys.path, sys.argv = pickle.load(sys.stdin.buffer)
from redkey.isolation.worker import serve
serve(*pickle.load(sys.stdin.buffer))
"""

Event = Loaded | Result | Caution


@dataclass
class _Lost(Exception):
    how: str
    doing: Importing | Trying
    output: str


@dataclass
class _Progress:
    """What outlasts a worker."""

    entries: list[Entry] = field(default_factory=list)
    unloaded: dict[str, str] = field(default_factory=dict)
    known: list[Result] = field(default_factory=list)
    due: dict[tuple[str, str], Entry] = field(default_factory=dict)  # by subject and claim
    strikes: Counter[str] = field(default_factory=Counter)

    def record(self, event: Event) -> bool:
        """Whether it is news: a second worker must load the same subjects as the first."""
        if isinstance(event, Loaded) and self.entries:
            if event.entries != self.entries:
                causes = "\n".join(event.unloaded.values())
                raise UsageError(f"A second load gave other subjects.\n{causes}".strip())
            return False
        if isinstance(event, Loaded):
            self.entries, self.unloaded = event.entries, event.unloaded
            self.due = {(e.name, claim): e for e in event.entries for claim in e.claims}
        elif isinstance(event, Result):
            self.known.append(event)
            self.due.pop((event.subject, event.claim), None)
        return True

    @property
    def finished(self) -> bool:
        return bool(self.entries) and not self.due

    def losses(self, lost: _Lost) -> list[Result]:
        """The error, and if the subject is given up, its remaining claims."""
        if isinstance(lost.doing, Importing):
            target = lost.doing.target
            message = f"Loading {target or 'the subjects'} {lost.how}.\n{lost.output}".strip()
            if self.entries or not target:
                raise UsageError(message) from None
            self.unloaded[target] = message
            return []
        entry = next(iter(self.due.values()))
        name = entry.name
        waiting = [claim for subject, claim in self.due if subject == name]
        claim = lost.doing.claim or waiting[0]  # it may be one that the selected claims rest on
        evidence = (Text(lost.output),) if lost.output else ()
        who = "The subject" if claim in CLAIMS else "The claim or its subject"
        losses = [Result(name, claim, Verdict.ERROR, f"{who} {lost.how}.", evidence=evidence)]
        self.strikes[name] += 1
        if self.strikes[name] >= _STRIKES:
            why = "Not tried: the subject kept hanging or crashing."
            losses += [Result(name, c, Verdict.INCONCLUSIVE, why) for c in waiting if c != claim]
        return [entry.finish(result) for result in losses]


def supervise(request: Request, targets: list[str]) -> Generator[Event, None, None]:
    """What was loaded, and then one result for each subject and claim."""
    progress = _Progress()
    while not progress.finished:
        try:
            with closing(_run_worker(request, targets, progress)) as events:
                while not progress.finished:
                    if progress.record(event := next(events)):
                        yield event
        except _Lost as lost:
            yield from filter(progress.record, progress.losses(lost))


def _run_worker(
    request: Request, targets: list[str], progress: _Progress
) -> Generator[Event, None, None]:
    """The events of one worker, which does not outlive them."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    with TemporaryDirectory(prefix="redkey-", ignore_cleanup_errors=True) as folder:
        called_at = np.memmap(f"{folder}/{CALLED_AT}", float, "w+", shape=1)
        arguments = request, targets, progress.known, progress.unloaded, folder
        orders = pickle.dumps((sys.path, sys.argv)) + pickle.dumps(arguments)
        worker = Child([sys.executable, *flags, "-Pu", "-c", _WORKER])
        try:
            yield from _listen(worker, orders, called_at, request.loading.timeout)
        finally:
            worker.stop()


def _listen(worker: Child, orders: bytes, called_at: Any, timeout: float) -> Iterator[Event]:
    doing: Importing | Trying = Importing("")
    since = time.monotonic()

    def deadline() -> float:
        if isinstance(doing, Importing):
            return since + _loading_limit(doing.target, timeout)
        return float(called_at[0] or inf) + timeout + _GRACE

    try:
        message = worker.exchange(orders, _first_message, deadline)
        while not isinstance(message, UsageError):
            if isinstance(message, Importing | Trying):
                doing, since = message, time.monotonic()
            else:
                doing = Trying() if isinstance(message, Loaded) else doing
                yield message
            message = worker.exchange(b"", pickle.load, deadline)
        raise message
    except (EOFError, pickle.UnpicklingError):
        death = worker.death()
        how = " the process ".join(death) if death else "closed the pipe to redkey"
    except TimeoutError:
        how = f"did not return within {timeout:g} s (see --timeout)"
        if isinstance(doing, Importing):
            how = f"did not end within {_loading_limit(doing.target, timeout):g} s"
        if os.name == "posix":  # it answers with its stack, even from native code
            worker.process.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
    raise _Lost(how, doing, users_part_of_dump(worker.last_output()))


def _first_message(pipe: IO[bytes]) -> Any:
    while pipe.readline() not in (READY, b""):
        pass
    return pickle.load(pipe)


def _loading_limit(target: str, timeout: float) -> float:
    """Loading is not a call, and a download takes as long as it takes."""
    return inf if target.startswith(("hf:", "ref:")) else max(_LEAST_LOADING, 5 * timeout)
