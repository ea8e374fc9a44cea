"""One life of a child process, which can neither block redkey nor outlive it."""

import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

from redkey.adapters.process import wire

_TAIL = 4000  # bytes of stderr
_GRACE = 1.0  # seconds for a dying child's status and last words
_POSIX = os.name == "posix"

# The guard leads the child's process group, and ends it when our end of its pipe closes: that
# happens even if redkey is killed. It reads the child's id, as the child may found its own group.
_GUARD = """
import os, sys
try: os.killpg(int(sys.stdin.read()), 9)
finally: os.killpg(0, 9)
"""

Group = list[Popen[bytes]]  # the guard, where there are process groups, and then the child


class Child:
    def __init__(self, words: Sequence[str], folder: str) -> None:
        group: Group = []
        self.stop = weakref.finalize(self, _end, group, os.getpid())
        try:
            _start(group, words, folder)
        except BaseException:
            self.stop()
            raise
        self._process, self._stderr = group[-1], bytearray()
        self._drain = _in_background(_keep_tail, self._process.stderr, self._stderr)
        _in_background(_mourn, group)

    def exchange(self, request: bytes, timeout: float, revive: wire.Revive) -> wire.Message:
        """Send a request and read the reply. Whatever goes wrong ends the child."""
        replies: SimpleQueue[wire.Message | Exception] = SimpleQueue()
        try:
            _in_background(_converse, self._process, request, revive, replies)
            reply = replies.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except Empty:
            how = f"did not answer within {timeout:g} s (is its stdout flushed?)"
            raise self.failure(how, TimeoutError) from None
        except BaseException:  # such as Ctrl-C: the reply to come would answer the wrong request
            self.stop()
            raise
        if isinstance(reply, Exception):
            raise self.failure(self._death() if isinstance(reply, EOFError) else f"printed {reply}")
        return reply

    def failure(self, how: str, kind: type[OSError] = ChildProcessError) -> OSError:
        """End the child, and say what it did and what it last wrote to stderr."""
        self.stop()
        self._drain.join(_GRACE)
        tail = "\n".join(self._stderr.decode(errors="replace").splitlines()[-25:]).strip()
        return kind(f"The program {how}." + f"\nThe end of its stderr:\n{tail}" * bool(tail))

    def _death(self) -> str:
        try:
            status = self._process.wait(_GRACE)
        except TimeoutExpired:
            return "closed its stdout before it had answered"
        if status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        return f"ended with status {status} before it had answered"


def _start(group: Group, words: Sequence[str], folder: str) -> None:
    guard: Any = None
    if _POSIX:
        python = [sys.executable, "-IS", "-c", _GUARD]
        group.append(guard := Popen(python, 0, stdin=PIPE, stdout=DEVNULL, process_group=0))
    leader = guard and guard.pid
    group.append(
        Popen(words, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=folder, process_group=leader)
    )
    if guard:
        guard.stdin.write(b"%d" % group[-1].pid)


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _converse(process: Any, request: bytes, revive: wire.Revive, replies: SimpleQueue[Any]) -> None:
    try:
        with suppress(OSError):  # it has died; its output will tell more
            process.stdin.write(request)
            process.stdin.flush()
        replies.put(wire.read(process.stdout, revive))
    except Exception as error:
        replies.put(error)


def _keep_tail(stream: Any, tail: bytearray) -> None:
    with stream:
        while chunk := os.read(stream.fileno(), 2**16):
            tail[:] = (tail + chunk)[-_TAIL:]


def _mourn(group: Group) -> None:
    """What a dead child started may hold its stdout open, and make a crash look like a hang."""
    group[-1].wait()
    _kill(group)


def _kill(group: Group) -> None:
    if group and group[0].returncode is None:  # once it is reaped, its id may be reused
        for process in reversed(group):
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL) if _POSIX else process.kill()


def _end(group: Group, owner: int) -> None:
    if os.getpid() != owner:  # a fork, such as a data loader's worker
        return
    _kill(group)
    for process in reversed(group):
        process.wait()
        for stream in filter(None, (process.stdin, process.stdout)):
            getattr(stream, "raw", stream).close()  # closing a buffer would wait for its reader
