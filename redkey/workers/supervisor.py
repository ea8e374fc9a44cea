"""Runs parts in a worker, and replaces the worker when a subject hangs or kills it."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import inf
from tempfile import TemporaryDirectory
from threading import Lock
from typing import IO, Any

import numpy as np

from redkey.api.cases import Entry, Loaded
from redkey.api.request import Request
from redkey.workers.parts import Part, Refused
from redkey.workers.worker import CALLED_AT, READY, Done, Importing, Order, Trying
from redkey_properties.engine.child_process import Child, Read
from redkey_properties.engine.tracebacks import users_part_of_dump
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import Caution, UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Verdict

_STRIKES = 3  # each costs a timeout and a reload, so a subject gets no more
_LEAST_LOADING = 60  # seconds: importing torch from a cold disk may take most of that
_GRACE = 0.5  # lets a user's program time out first: that error shows its stderr

# glibc would hand each large array back to the system, and fault its pages in again for the next.
_REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31)}

# The worker imports what we would, so it takes over our path before anything else.
_WORKER = """
import pickle, sys
sys.path, sys.argv = pickle.load(sys.stdin.buffer)
from redkey.workers.worker import serve
serve(*pickle.load(sys.stdin.buffer))
"""

Event = Loaded | Refused | Result | Caution


@dataclass
class _Lost(Exception):
    how: str
    doing: Importing | Trying
    output: str


@dataclass
class _Progress:
    """What outlasts a worker, of one part."""

    loaded: Loaded | None = None
    unloaded: dict[str, str] = field(default_factory=dict)
    known: list[Result] = field(default_factory=list)
    due: dict[tuple[str, str], Entry] = field(default_factory=dict)  # by subject and claim
    strikes: Counter[str] = field(default_factory=Counter)

    def record(self, event: Event) -> bool:
        """Whether it is news: a second worker must load the same subjects as the first."""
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
        return True

    @property
    def finished(self) -> bool:
        return self.loaded is not None and not self.due

    def losses(self, lost: _Lost) -> list[Result]:
        """The error, and if the subject is given up, its remaining claims."""
        if self.finished:  # it was lost after its last result
            return []
        if isinstance(lost.doing, Importing):
            target = lost.doing.target
            message = f"Loading {target or 'the subjects'} {lost.how}.\n{lost.output}".strip()
            if self.loaded or not target:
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


class Supervisor:
    """One job. `close` may be called from another thread, and ends it."""

    def __init__(self, request: Request, among_others: bool) -> None:
        self._request, self._among_others = request, among_others
        self._worker: _Worker | None = None
        self._closed, self._changing = False, Lock()

    def start(self) -> "_Worker":
        """The worker, once it is ready for a part."""
        with self._changing:
            if self._closed:
                raise RuntimeError("The run has ended.")
            worker = self._worker = self._worker or _Worker(self._request, self._among_others)
        try:
            worker.await_ready()
        except _Lost as lost:
            raise UsageError(f"Starting a worker {lost.how}.\n{lost.output}".strip()) from None
        return worker

    def run(self, part: Part) -> Iterator[Event]:
        """What was loaded, and then one result for each subject and claim."""
        progress = _Progress()
        try:
            yield from self._run(part, progress)
        except UsageError as error:
            if not (part.targets and self._among_others):
                raise
            yield Refused(str(error))
        if progress.loaded and progress.loaded.large:
            self._dismiss()  # libraries keep caches, so only the worker's end frees it for certain

    def _run(self, part: Part, progress: _Progress) -> Iterator[Event]:
        while not progress.finished:
            try:
                events = self.start().run(Order(part, progress.known, progress.unloaded))
                yield from filter(progress.record, events)
            except UsageError:
                self._dismiss()  # it may be in the middle of the part
                raise
            except _Lost as lost:
                self._dismiss()
                yield from filter(progress.record, progress.losses(lost))

    def close(self) -> None:
        self._closed = True
        self._dismiss()

    def _dismiss(self) -> None:
        with self._changing:
            if self._worker:
                self._worker.cleanup.close()
            self._worker = None


class _Worker:
    """Our end of a worker process."""

    def __init__(self, request: Request, among_others: bool) -> None:
        self.cleanup = ExitStack()
        folder = self.cleanup.enter_context(
            TemporaryDirectory(prefix="redkey-", ignore_cleanup_errors=True)
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self._child = Child(
            [sys.executable, *flags, "-Pu", "-c", _WORKER], None, _REUSE_MEMORY | os.environ
        )
        self.cleanup.callback(self._child.stop)
        self._called_at = np.memmap(f"{folder}/{CALLED_AT}", float, "w+", shape=1)
        self._timeout = request.loading.timeout
        # A target that parses its command line must not be handed ours.
        self._greeting = pickle.dumps((sys.path, sys.argv[:1]))
        self._greeting += pickle.dumps((request, among_others, folder))
        self._doing: Importing | Trying = Importing("")
        self._since = time.monotonic()

    def await_ready(self) -> None:
        if self._greeting:
            self._exchange(self._greeting, _skip_to_ready)
            self._greeting = b""

    def run(self, order: Order) -> Iterator[Event]:
        self._begin(Importing(""))
        message = self._exchange(pickle.dumps(order))
        while not isinstance(message, Done):
            if isinstance(message, UsageError):
                raise message
            if isinstance(message, Importing | Trying):
                self._begin(message)
            elif isinstance(message, Loaded):
                self._begin(Trying())
                yield message
            else:
                yield message
            message = self._exchange(b"")

    def _begin(self, doing: Importing | Trying) -> None:
        self._doing, self._since = doing, time.monotonic()

    def _deadline(self) -> float:
        if isinstance(self._doing, Importing):
            return self._since + _loading_limit(self._doing.target, self._timeout)
        return float(self._called_at[0] or inf) + self._timeout + _GRACE

    def _exchange(self, sent: bytes, read: Read = pickle.load) -> Any:
        try:
            return self._child.exchange(sent, read, self._deadline)
        except (EOFError, pickle.UnpicklingError):
            death = self._child.death()
            how = " the process ".join(death) if death else "closed the pipe to redkey"
        except TimeoutError:
            how = f"did not return within {self._timeout:g} s (see --timeout)"
            if isinstance(self._doing, Importing):
                how = f"did not end within {_loading_limit(self._doing.target, self._timeout):g} s"
            if os.name == "posix":  # it answers with its stack, even from native code
                self._child.process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)
        raise _Lost(how, self._doing, users_part_of_dump(self._child.last_output()))


def _skip_to_ready(pipe: IO[bytes]) -> None:
    while (line := pipe.readline()) != READY:
        if not line:
            raise EOFError


def _loading_limit(target: str, timeout: float) -> float:
    """Loading is not a call, and a download takes as long as it takes."""
    return inf if target.startswith(("hf:", "ref:")) else max(_LEAST_LOADING, 5 * timeout)
