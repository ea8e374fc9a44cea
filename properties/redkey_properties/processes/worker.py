"""A Python process that takes orders, so that a hang or a crash costs only one of them."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from math import inf
from tempfile import TemporaryDirectory
from threading import Lock
from typing import IO, Any

import numpy as np

from redkey_properties.processes.child import Child, Read
from redkey_properties.processes.serving import DEADLINE, READY, Done, Handler
from redkey_spec.errors import UsageError

# glibc would hand each large array back to the system, and fault its pages in again for the next.
_REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31)}
# After each of NumPy's products its threads would spin, on the cores that torch needs next.
TUNED = _REUSE_MEMORY | {"OPENBLAS_THREAD_TIMEOUT": "16"}

# The worker imports what we would, so it takes over our path before anything else.
_START = """
import pickle, sys
sys.path, sys.argv = pickle.load(sys.stdin.buffer)
from redkey_properties.processes.serving import serve
serve(*pickle.load(sys.stdin.buffer))
"""
HUNG = "did not end in time"


class Lost(Exception):
    """A worker's process has hung or died."""

    def __init__(self, how: str, output: str) -> None:
        super().__init__(f"A worker {how}.\n{output}".strip())
        self.how = how  # `HUNG`, or such as "ended the process with status 3"
        self.output = output  # the end of its stderr, with its stack if it could give that


class Worker:
    """Calls `handler(order, channel)` in a process that starts whenever there is none.

    The handler and the orders are pickled. `close` may be called from another thread.
    """

    def __init__(self, handler: Handler, environment: Mapping[str, str] | None = None) -> None:
        self._handler, self._environment = handler, environment
        self._cleanup, self._changing = ExitStack(), Lock()
        self._running = self._closed = False

    def start(self, timeout: float = inf) -> None:
        """Return once it is ready for an order."""
        with self._changing:
            if self._closed:
                raise RuntimeError("The worker is closed.")
            if self._running:
                return
            temporary = TemporaryDirectory(prefix="redkey-", ignore_cleanup_errors=True)
            folder = self._cleanup.enter_context(temporary)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            words = [sys.executable, *flags, "-Pu", "-c", _START]
            self._child = Child(words, None, self._environment)
            self._cleanup.callback(self._child.stop)
            self._deadline = np.memmap(f"{folder}/{DEADLINE}", float, "w+", shape=1)
            self._running = True
        # A target that parses its command line must not be handed ours.
        greeting = pickle.dumps((sys.path, sys.argv[:1])) + pickle.dumps((self._handler, folder))
        self._deadline[0] = time.monotonic() + timeout
        try:
            self._exchange(greeting, _skip_to_ready)
        except Lost as lost:
            raise UsageError(f"Starting a worker {lost.how}.\n{lost.output}".strip()) from None

    def run(self, order: Any, timeout: float = inf) -> Iterator[Any]:
        """What the handler sends, and then `Done`. Raises `Lost`, or the handler's `UsageError`."""
        self.start()
        self._deadline[0] = time.monotonic() + timeout
        sent, message = pickle.dumps(order), None
        while not isinstance(message, Done):
            message, sent = self._exchange(sent), b""
            if isinstance(message, UsageError):
                raise message
            yield message

    def call(self, order: Any, timeout: float = inf) -> Any:
        """What the handler returns."""
        *_, done = self.run(order, timeout)
        return done.value

    def dismiss(self) -> None:
        """End the process. The next order starts another."""
        with self._changing:
            self._cleanup.close()
            self._running = False

    def close(self) -> None:
        self._closed = True
        self.dismiss()

    def _exchange(self, sent: bytes, read: Read = pickle.load) -> Any:
        try:
            return self._child.exchange(sent, read, lambda: float(self._deadline[0]))
        except (EOFError, pickle.UnpicklingError):
            death = self._child.death()
            how = " the process ".join(death) if death else "closed the pipe to redkey"
        except TimeoutError:
            how = HUNG
            if os.name == "posix":  # it answers with its stack, even from native code
                self._child.process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)
        output = self._child.last_output()
        self.dismiss()
        raise Lost(how, output)


def _skip_to_ready(pipe: IO[bytes]) -> None:
    while (line := pipe.readline()) != READY:
        if not line:
            raise EOFError
