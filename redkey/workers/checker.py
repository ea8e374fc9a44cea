"""What a worker does with a part of a run: it loads the subjects, and sends their results."""

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from math import inf
from typing import Any

from redkey.api.request import Request
from redkey.targets.loading import Loader
from redkey.workers.parts import Portion
from redkey_properties.frameworks import devices, one_thread
from redkey_properties.models.harness.budget import SMALL, size_of
from redkey_properties.processes.serving import Channel
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.learner import Learner, Trainer
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_properties.subjects.server import Server
from redkey_properties.subjects.text import TextModel
from redkey_spec.claim import Claim
from redkey_spec.errors import Caution, Notice
from redkey_spec.results import Result

_LEAST_LOADING = 60  # seconds: importing torch from a cold disk may take most of that
_GRACE = 0.5  # lets a user's program time out first: that error shows its stderr


@dataclass(frozen=True)
class Importing:
    """Sent before each target, so that the supervisor knows which one hung or crashed."""

    target: str


@dataclass(frozen=True)
class Trying:
    """Sent when the subject is called for another claim. The id is empty between claims."""

    claim: str = ""


@dataclass(frozen=True)
class Order:
    """One part to run, with what an earlier worker found before it was lost."""

    part: Portion
    known: list[Result]
    unloaded: dict[str, str]


def loading_limit(target: str, timeout: float) -> float:
    """Loading is not a call, and a download takes as long as it takes."""
    return inf if target.startswith(("hf:", "ref:")) else max(_LEAST_LOADING, 5 * timeout)


class Checker:
    """A worker's handler. It keeps the original from one order to the next."""

    def __init__(self, request: Request, among_others: bool) -> None:
        self._request, self._among_others = request, among_others
        self._loader, self._timeout = Loader(request.loading), request.loading.timeout

    def __call__(self, order: Order, channel: Channel) -> None:
        self._channel, self._claim = channel, ""
        _forward_cautions(channel)
        self._run(order)
        self._importing("")  # so that a finaliser that hangs meets a deadline
        self._loader.forget()

    def _run(self, order: Order) -> None:
        part = order.part
        if part.targets and all(target.startswith("hf:") for target in part.targets):
            gc.disable()  # importing transformers makes millions of objects, and little garbage
        candidates, loaded = self._request.load_part(
            part.targets, self._loader, part.builder, self._watch, self._importing, order.unloaded
        )
        gc.enable()
        large = devices.is_occupied() or any(
            _is_large(candidate.subject_run.subject) for candidate in candidates if candidate.claims
        )
        self._channel.allow(inf)
        self._channel.send(replace(loaded, large=large))
        # Whatever the number of jobs, since the number of threads may change rounding.
        with one_thread() if self._among_others and not large else nullcontext():
            while candidates:
                candidate = candidates.pop(0)  # so that a finished model's memory is freed
                settled = {r.claim: r for r in order.known if r.subject == candidate.name}
                candidate.subject_run.results.update(settled)
                for result in candidate.results():
                    self._trying("")
                    if result.claim not in settled:
                        self._channel.send(result)

    def _importing(self, target: str) -> None:
        self._channel.send(Importing(target))
        self._channel.allow(loading_limit(target, self._timeout))

    def _trying(self, claim: str) -> None:
        if claim != self._claim:
            self._claim = claim
            self._channel.send(Trying(claim))

    @contextmanager
    def _watch(self, claim: Claim) -> Iterator[None]:
        self._trying(claim.id)
        self._channel.allow(self._timeout + _GRACE)
        try:
            yield
        finally:
            self._channel.allow(inf)


@cache  # once for a process
def _forward_cautions(channel: Channel) -> None:
    show = warnings.showwarning

    def forward(message: Any, *rest: Any) -> None:
        if isinstance(message, Caution):
            # The supervisor can't import a user's subclass.
            channel.send(message if type(message) is Notice else Caution(str(message)))
        else:
            show(message, *rest)

    warnings.showwarning = forward  # type: ignore[assignment]


def _is_large(subject: Subject) -> bool:
    if isinstance(subject, Port):  # its own checkpoints are tiny
        return subject.checkpoint is not None
    if isinstance(subject, TextModel):  # its size can't be told, and most are real ones
        return "torch" in sys.modules or "onnxruntime" in sys.modules
    if isinstance(subject, Server):
        return subject.against is not None and _is_large(subject.against)
    if isinstance(subject, Learner | Trainer):
        return _is_large(subject.model)
    return isinstance(subject, Model) and size_of(subject) >= SMALL
