"""The process in which the command runs subjects, so that a hang or a crash is only a verdict."""

import faulthandler
import gc
import os
import pickle
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey.cases import Entry
from redkey.request import Request
from redkey_spec.claim import Claim
from redkey_spec.errors import Caution, UsageError
from redkey_spec.results import Result

READY = b"redkey's messages follow\n"  # on stdout, after anything that Python's start printed
# A file with the time at which the subject's current call began, or 0. Both processes map it,
# since a message for each call would cost more than many a call does.
CALLED_AT = "called_at"


@dataclass(frozen=True)
class Importing:
    """Sent before each target, so that the supervisor knows which one hung or crashed."""

    target: str


@dataclass(frozen=True)
class Trying:
    """Sent when the subject is called for another claim. The id is empty between claims."""

    claim: str = ""


@dataclass(frozen=True)
class Loaded:
    """The subjects, and why any target could not be loaded. `Result`s follow."""

    entries: list[Entry]
    unloaded: dict[str, str]


class _Channel:
    """Tells the supervisor what happens, in pickles on what was stdout."""

    def __init__(self, folder: str) -> None:
        self._called_at = np.memmap(f"{folder}/{CALLED_AT}", float)
        self._claim = ""
        self._pipe = os.fdopen(os.dup(1), "wb", closefd=False)  # it closes only when we die
        self._pipe.write(b"\n" + READY)

    def send(self, message: object) -> None:
        self._pipe.write(pickle.dumps(message))
        self._pipe.flush()

    def trying(self, claim: str) -> None:
        if claim != self._claim:
            self._claim = claim
            self.send(Trying(claim))

    @contextmanager
    def watch(self, claim: Claim) -> Iterator[None]:
        self.trying(claim.id)
        self._called_at[0] = time.monotonic()
        try:
            yield
        finally:
            self._called_at[0] = 0


def serve(
    request: Request, targets: list[str], known: list[Result], unloaded: dict[str, str], folder: str
) -> None:
    """`known` and `unloaded` are what earlier workers found. The supervisor clears `folder`."""
    channel, supervisor = _Channel(folder), os.dup(0)
    _isolate(folder)
    show = warnings.showwarning

    def forward_cautions(message: Any, *rest: Any) -> None:
        return channel.send(message) if isinstance(message, Caution) else show(message, *rest)

    warnings.showwarning = forward_cautions  # type: ignore[assignment]
    try:
        if all(target.startswith("hf:") for target in targets):
            gc.disable()  # importing transformers makes millions of objects, and little garbage
        cases, unloaded = request.load(
            targets, channel.watch, lambda target: channel.send(Importing(target)), unloaded
        )
        gc.enable()
        channel.send(Loaded([case.entry for case in cases], unloaded))
        while cases:
            case = cases.pop(0)  # so that a finished model's memory is freed
            settled = {result.claim: result for result in known if result.subject == case.name}
            case.subject_run.results.update(settled)
            for result in case.results():
                channel.trying("")
                if result.claim not in settled:
                    channel.send(result)
    except UsageError as error:
        channel.send(UsageError(str(error)))
    os.read(supervisor, 1)  # the supervisor ends us, with whatever the subjects started


def _isolate(folder: str) -> None:
    """Keep the subjects from the supervisor's pipes and the terminal; show a crash's stack."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tempfile.tempdir = folder
    faulthandler.enable(all_threads=False)
    if os.name == "posix":
        os.setsid()
        faulthandler.register(signal.SIGUSR1, all_threads=False)
