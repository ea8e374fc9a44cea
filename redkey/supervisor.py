"""Runs a request in a worker, and replaces the worker when a subject hangs or kills it."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from tempfile import TemporaryDirectory

from redkey.request import Request
from redkey.worker import Loaded, Pulse, kill_group, serve
from redkey_properties.tracebacks import users_part_of_dump
from redkey_spec.errors import Caution, UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Verdict

_STRIKES = 3  # each costs a timeout and a reload, so a subject gets no more
_LOG_LIMIT = 2**22
_GRACE = 0.5  # lets a child process time out first: that error shows its stderr

Event = Loaded | Result | Caution


class _Lost(Exception):
    def __init__(self, how: str, claim: str, output: str) -> None:
        self.how, self.claim, self.output = how, claim, output


def supervise(request: Request, targets: list[str]) -> Generator[Event, None, None]:
    """What was loaded, and then one result for each subject and claim."""
    due: dict[tuple[str, str], str] | None = None  # (subject, claim) -> target, in order
    known: list[Result] = []
    strikes: Counter[str] = Counter()
    while due is None or due:
        try:
            loaded = False
            with closing(_events(request, targets, known)) as events:
                for event in events:
                    if isinstance(event, Loaded):
                        loaded = True
                        if due is not None:
                            continue
                        due = {(s, c): t for s, t, claims in event.subjects for c in claims}
                    elif isinstance(event, Result) and due:
                        known.append(event)
                        due.pop((event.subject, event.claim), None)
                    yield event
                    if due == {}:
                        return
        except _Lost as lost:
            if due is None:
                names = " ".join(targets)
                raise UsageError(f"Loading {names} {lost.how}.\n{lost.output}".strip()) from None
            subject = next(iter(due))[0]
            strikes[subject] += 1
            for result in _losses(lost, subject, due, strikes[subject] >= _STRIKES or not loaded):
                known.append(result)
                if (target := due.pop((subject, result.claim), None)) is not None:
                    yield request.finish(result, target)


def _losses(lost: _Lost, subject: str, due: dict[tuple[str, str], str], last: bool) -> list[Result]:
    """The error, and if the subject is given up, its remaining claims."""
    waiting = [claim for name, claim in due if name == subject]
    evidence = (Text(lost.output),) if lost.output else ()
    # What was lost may be a claim that the selected ones only rest on.
    claim = waiting[0] if last and lost.claim not in waiting else lost.claim
    error = Result(subject, claim, Verdict.ERROR, f"The subject {lost.how}.", evidence=evidence)
    why = "Not tried: the subject kept hanging or crashing."
    rest = [
        Result(subject, other, Verdict.INCONCLUSIVE, why) for other in waiting if other != claim
    ]
    return [error, *rest] if last else [error]


def _events(
    request: Request, targets: list[str], known: list[Result]
) -> Generator[Event, None, None]:
    """The messages of one worker, which does not outlive them."""
    context = multiprocessing.get_context("spawn")
    channel, sender = context.Pipe(duplex=False)
    pulse = RawValue(Pulse)
    with TemporaryDirectory(prefix="redkey-") as folder, channel:
        log = Path(folder, "output")
        log.touch()
        worker = context.Process(
            target=serve, args=(request, targets, known, sender, pulse, str(log))
        )
        worker.start()
        sender.close()
        timeout = request.loading.timeout
        # Loading is not a call, and a download takes as long as it takes.
        downloads = any(target.startswith(("hf:", "ref:")) for target in targets)
        loading = float("inf") if downloads else max(60, 5 * timeout)
        try:
            yield from _listen(worker, channel, pulse, log, timeout, loading)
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
    loading: float,
) -> Iterator[Event]:
    started = time.monotonic()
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
                loading = float("inf") if isinstance(message, Loaded) else loading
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
