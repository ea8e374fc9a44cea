"""The far end of a worker: it takes orders on stdin, and answers in pickles on stdout."""

import faulthandler
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey_spec.errors import UsageError

READY = b"redkey's messages follow\n"  # on stdout, after anything that Python's start printed
# A file with the time at which the worker is taken to hang. Both processes map it, since a
# message for each call of a subject would cost more than many a call does.
DEADLINE = "deadline"


@dataclass(frozen=True)
class Done:
    """The last message about an order, with what the handler returned."""

    value: Any


class Channel:
    """A handler's line to the process that gave the order."""

    def __init__(self, folder: str) -> None:
        self._deadline = np.memmap(f"{folder}/{DEADLINE}", float)
        self._pipe = os.fdopen(os.dup(1), "wb", closefd=False)  # it closes only when we die
        self._pipe.write(b"\n" + READY)
        self._pipe.flush()

    def send(self, message: object) -> None:
        self._pipe.write(pickle.dumps(message))
        self._pipe.flush()

    def allow(self, seconds: float) -> None:
        """Move the deadline to this far from now."""
        self._deadline[0] = time.monotonic() + seconds


Handler = Callable[[Any, Channel], Any]  # of an order


def serve(handler: Handler, folder: str) -> None:
    """Take one order after another. The other end kills us, and clears `folder`."""
    channel, orders = Channel(folder), os.fdopen(os.dup(0), "rb")
    _isolate(folder)
    while orders.peek(1):
        try:
            channel.send(Done(handler(pickle.load(orders), channel)))
        except UsageError as error:
            channel.send(UsageError(str(error)))  # the other end can't import a user's subclass


def _isolate(folder: str) -> None:
    """Keep the handler from our pipes and the terminal, and show a crash's stack."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tempfile.tempdir = folder
    faulthandler.enable(all_threads=False)
    if os.name == "posix":
        os.setsid()
        faulthandler.register(signal.SIGUSR1, all_threads=False)
