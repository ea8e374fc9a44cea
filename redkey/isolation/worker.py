"""The process in which the command runs subjects, so that a hang or a crash is only a verdict."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure, c_char, c_double
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from redkey.cases import Entry
from redkey.request import Request
from redkey_spec.claim import Claim
from redkey_spec.errors import Caution, UsageError
from redkey_spec.results import Result


class Pulse(Structure):
    """Shared memory, which the supervisor can read even when the worker is stuck or dead."""

    _fields_ = (("claim", c_char * 80), ("called_at", c_double))  # 0 between calls


@dataclass(frozen=True)
class Importing:
    """Sent before each target, so that the supervisor knows which one hung or crashed."""

    target: str


@dataclass(frozen=True)
class Loaded:
    """The subjects, and why any target could not be loaded. `Result`s follow."""

    entries: list[Entry]
    unloaded: dict[str, str]


def serve(
    request: Request,
    targets: list[str],
    known: list[Result],
    unloaded: dict[str, str],
    channel: Connection,
    pulse: Pulse,
    log: str,
) -> None:
    _isolate(log)
    show = warnings.showwarning

    def forward_cautions(message: Any, *rest: Any) -> None:
        return channel.send(message) if isinstance(message, Caution) else show(message, *rest)

    warnings.showwarning = forward_cautions  # type: ignore[assignment]

    @contextmanager
    def watch(claim: Claim) -> Iterator[None]:
        pulse.claim, pulse.called_at = claim.id.encode(), time.monotonic()
        try:
            yield
        finally:
            pulse.called_at = 0

    try:
        if all(target.startswith("hf:") for target in targets):
            gc.disable()  # importing transformers makes millions of objects, and little garbage
        cases, unloaded = request.load(
            targets, watch, lambda target: channel.send(Importing(target)), unloaded
        )
        gc.enable()
        channel.send(Loaded([case.entry for case in cases], unloaded))
        while cases:
            case = cases.pop(0)  # so that a finished model's memory is freed
            settled = {result.claim: result for result in known if result.subject == case.name}
            case.subject_run.results.update(settled)
            pulse.claim = b""
            for result in case.results():
                pulse.claim = b""
                if result.claim not in settled:
                    channel.send(result)
    except UsageError as error:
        channel.send(UsageError(str(error)))
    threading.Event().wait()  # the supervisor ends us, with whatever the subjects started


def _isolate(log: str) -> None:
    """Send all output to the log, and make this process and its children one group."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    tempfile.tempdir = str(Path(log).parent)  # the supervisor clears it, however we end
    faulthandler.enable(all_threads=False)
    multiprocessing.set_start_method(None, force=True)  # a DataLoader gets its usual kind
    if os.name == "posix":
        os.setsid()
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_follow_supervisor, daemon=True).start()


def _follow_supervisor() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    wait([parent.sentinel])
    kill_group(os.getpid())


def kill_group(pid: int) -> None:
    if os.name == "posix":
        os.killpg(pid, signal.SIGKILL)
    else:
        os.kill(pid, signal.SIGTERM)
