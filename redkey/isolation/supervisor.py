"""Runs a request in a worker, and replaces the worker when a subject hangs or kills it."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from tempfile import TemporaryDirectory

from redkey.cases import Entry
from redkey.isolation.worker import Importing, Loaded, Pulse, kill_group, serve
from redkey.request import Request
from redkey_properties.engine.tracebacks import users_part_of_dump
from redkey_spec.errors import Caution, UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Verdict

_STRIKES = 3  # each costs a timeout and a reload, so a subject gets no more
_LEAST_LOADING = 60  # seconds: importing torch from a cold disk may take most of that
_LOG_LIMIT = 2**22
_GRACE = 0.5  # lets a child process time out first: that error shows its stderr

Event = Loaded | Result | Caution


class _Lost(Exception):
    def __init__(self, how: str, claim: str, output: str) -> None:
        self.how, self.claim, self.output = how, claim, output


@dataclass
class _Progress:
    """What outlasts a worker."""

    entries: list[Entry] = field(default_factory=list)
    unloaded: dict[str, str] = field(default_factory=dict)
    known: list[Result] = field(default_factory=list)
    due: dict[tuple[str, str], Entry] = field(default_factory=dict)  # by subject and claim
    strikes: Counter[str] = field(default_factory=Counter)

    def begin(self, loaded: Loaded) -> None:
        self.entries, self.unloaded = loaded.entries, loaded.unloaded
        self.due = {(e.name, claim): e for e in loaded.entries for claim in e.claims}

    def settle(self, result: Result) -> Result:
        self.known.append(result)
        self.due.pop((result.subject, result.claim), None)
        return result

    def losses(self, lost: _Lost) -> list[Result]:
        """The error, and if the subject is given up, its remaining claims."""
        entry = next(iter(self.due.values()))
        name = entry.name
        waiting = [claim for subject, claim in self.due if subject == name]
        claim = lost.claim or waiting[0]  # it may be one that the selected claims only rest on
        evidence = (Text(lost.output),) if lost.output else ()
        losses = [Result(name, claim, Verdict.ERROR, f"The subject {lost.how}.", evidence=evidence)]
        self.strikes[name] += 1
        if self.strikes[name] >= _STRIKES:
            why = "Not tried: the subject kept hanging or crashing."
            losses += [Result(name, c, Verdict.INCONCLUSIVE, why) for c in waiting if c != claim]
        return [entry.finish(result) for result in losses]


def supervise(request: Request, targets: list[str]) -> Generator[Event, None, None]:
    """What was loaded, and then one result for each subject and claim."""
    progress = _Progress()
    while progress.due or not progress.entries:
        importing: str | None = ""  # None once all is loaded
        try:
            with closing(_events(request, targets, progress)) as events:
                for event in events:
                    if isinstance(event, Importing):
                        importing = event.target
                    elif isinstance(event, Loaded) and progress.entries:
                        importing = None
                        if event.entries != progress.entries:
                            causes = "\n".join(event.unloaded.values())
                            raise UsageError(
                                f"A second load gave other subjects.\n{causes}".strip()
                            )
                    elif isinstance(event, Loaded):
                        importing = None
                        progress.begin(event)
                        yield event
                    elif isinstance(event, Result):
                        yield progress.settle(event)
                        if not progress.due:
                            return
                    else:
                        yield event
        except _Lost as lost:
            if importing is None:
                yield from map(progress.settle, progress.losses(lost))
                continue
            message = f"Loading {importing or 'the subjects'} {lost.how}.\n{lost.output}".strip()
            if progress.entries or not importing:
                raise UsageError(message) from None
            progress.unloaded[importing] = message


def _events(
    request: Request, targets: list[str], progress: _Progress
) -> Generator[Importing | Event, None, None]:
    """The messages of one worker, which does not outlive them."""
    context = multiprocessing.get_context("spawn")
    channel, sender = context.Pipe(duplex=False)
    pulse = RawValue(Pulse)
    with TemporaryDirectory(prefix="redkey-") as folder, channel:
        log = Path(folder, "output")
        log.touch()
        arguments = request, targets, progress.known, progress.unloaded, sender, pulse, str(log)
        worker = context.Process(target=serve, args=arguments)
        worker.start()
        sender.close()
        try:
            yield from _listen(worker, channel, pulse, log, request.loading.timeout)
        finally:
            with suppress(OSError):
                kill_group(worker.pid or 0)
            worker.kill()
            worker.join()


def _listen(
    worker: BaseProcess,
    channel: Connection,
    pulse: Pulse,
    log: Path,
    timeout: float,
) -> Iterator[Importing | Event]:
    started, loading = time.monotonic(), _loading_limit("", timeout)
    while True:
        how = ""
        if channel.poll(0.05):
            try:
                message = channel.recv()
            except (EOFError, OSError):
                worker.join(5)
                how = _death(worker.exitcode)
            else:
                if isinstance(message, UsageError):
                    raise message
                if isinstance(message, Importing):
                    started, loading = time.monotonic(), _loading_limit(message.target, timeout)
                elif isinstance(message, Loaded):
                    loading = float("inf")
                yield message
                continue
        elif not worker.is_alive():  # its own children may still hold the pipe open
            how = _death(worker.exitcode)
        elif time.monotonic() - started > loading:
            how = _hang(worker, f"did not end within {loading:g} s")
        elif (called_at := pulse.called_at) and time.monotonic() - called_at > timeout + _GRACE:
            how = _hang(worker, f"did not return within {timeout:g} s (see --timeout)")
        if how:
            tail = log.read_bytes()[-20_000:].decode(errors="replace")
            raise _Lost(how, pulse.claim.decode(), users_part_of_dump(tail))
        if log.stat().st_size > _LOG_LIMIT:
            os.truncate(log, 0)


def _loading_limit(target: str, timeout: float) -> float:
    """Loading is not a call, and a download takes as long as it takes."""
    return float("inf") if target.startswith(("hf:", "ref:")) else max(_LEAST_LOADING, 5 * timeout)


def _hang(worker: BaseProcess, how: str) -> str:
    if os.name == "posix" and worker.pid:
        os.kill(worker.pid, signal.SIGUSR1)  # it answers with its stack, even from native code
        time.sleep(0.2)
    return how


def _death(status: int | None) -> str:
    if status is None or status >= 0:
        return f"ended the process with status {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"crashed the process ({signal.strsignal(-status)}{hint})"
