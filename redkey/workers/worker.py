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
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redkey.api.request import Request
from redkey.targets.loading import Loader
from redkey.workers.parts import Part
from redkey_properties.frameworks import one_thread
from redkey_properties.models.harness.budget import SMALL, size_of
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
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
class Done:
    """Sent when a part's results are all in."""


@dataclass(frozen=True)
class Order:
    """One part to run, with what an earlier worker found before it was lost."""

    part: Part
    known: list[Result]
    unloaded: dict[str, str]


class _Channel:
    """Tells the supervisor what happens, in pickles on what was stdout."""

    def __init__(self, folder: str) -> None:
        self._called_at = np.memmap(f"{folder}/{CALLED_AT}", float)
        self._claim = ""
        self._pipe = os.fdopen(os.dup(1), "wb", closefd=False)  # it closes only when we die
        self._pipe.write(b"\n" + READY)
        self._pipe.flush()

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


def serve(request: Request, among_others: bool, folder: str) -> None:
    """Run one order after another. The supervisor ends us, and clears `folder`."""
    channel, orders = _Channel(folder), os.fdopen(os.dup(0), "rb")
    _isolate(folder)
    show = warnings.showwarning

    def forward_cautions(message: Any, *rest: Any) -> None:
        if isinstance(message, Caution):
            channel.send(Caution(str(message)))  # the supervisor can't import a user's subclass
        else:
            show(message, *rest)

    warnings.showwarning = forward_cautions  # type: ignore[assignment]
    loader = Loader(request.loading)
    while orders.peek(1):
        try:
            _run(request, pickle.load(orders), loader, channel, among_others)
        except UsageError as error:
            channel.send(UsageError(str(error)))
        else:
            channel.send(Importing(""))  # so that a finaliser that hangs meets a deadline
            loader.forget()
            channel.send(Done())


def _run(
    request: Request, order: Order, loader: Loader, channel: _Channel, among_others: bool
) -> None:
    def announce(target: str) -> None:
        channel.send(Importing(target))

    part = order.part
    if part.targets and all(target.startswith("hf:") for target in part.targets):
        gc.disable()  # importing transformers makes millions of objects, and little garbage
    cases, loaded = request.load_part(
        part.targets, loader, part.builder, channel.watch, announce, order.unloaded
    )
    gc.enable()
    large = any(_is_large(case.subject_run.subject) for case in cases if case.claims)
    channel.send(replace(loaded, large=large))
    # This does not depend on the number of jobs, since the number of threads may change rounding.
    with one_thread() if among_others and not large else nullcontext():
        while cases:
            case = cases.pop(0)  # so that a finished model's memory is freed
            settled = {
                result.claim: result for result in order.known if result.subject == case.name
            }
            case.subject_run.results.update(settled)
            for result in case.results():
                channel.trying("")
                if result.claim not in settled:
                    channel.send(result)


def _is_large(subject: Subject) -> bool:
    if isinstance(subject, Port):  # its own checkpoints are tiny
        return subject.checkpoint is not None
    return isinstance(subject, Model) and size_of(subject) >= SMALL


def _isolate(folder: str) -> None:
    """Keep the subjects from the supervisor's pipes and the terminal; show a crash's stack."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tempfile.tempdir = folder
    faulthandler.enable(all_threads=False)
    if os.name == "posix":
        os.setsid()
        faulthandler.register(signal.SIGUSR1, all_threads=False)
