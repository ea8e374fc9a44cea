"""A child process that can neither block redkey nor outlive it: a worker, or a user's program."""

import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import IO, Any

_TAIL = 20_000  # bytes of stderr, enough for faulthandler's deepest stack
_GRACE = 1.0  # seconds for a dying child's status and last output to arrive
_POLL = 0.05  # seconds between looks at the deadline
_POSIX = os.name == "posix"

# The guard leads the child's process group, and ends it when our end of its pipe closes: that
# happens even if redkey is killed. It reads the child's id, as the child may found its own group.
_GUARD = """
import os, sys
try: os.killpg(int(sys.stdin.read()), 9)
finally: os.killpg(0, 9)
"""

Group = list[Popen[bytes]]  # the guard, where there are process groups, and then the child
Read = Callable[[IO[bytes]], Any]


class Child:
    """`stop()` kills it with all that it started, and so does dropping it."""

    def __init__(
        self,
        words: Sequence[str],
        folder: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        group: Group = []
        self.stop = weakref.finalize(self, _end, group, os.getpid())
        try:
            _start(group, words, cwd=folder, env=environment)
        except BaseException:
            self.stop()
            raise
        self.process, self._stderr = group[-1], bytearray()
        self._drain = _in_background(_keep_tail, self.process.stderr, self._stderr)
        self._life = _in_background(_kill_after_death, group)

    def exchange(self, request: bytes, read: Read, deadline: Callable[[], float]) -> Any:
        """Write the request to its stdin, and return what `read` makes of its stdout.

        Raises EOFError if it dies, and TimeoutError once `time.monotonic()` passes the deadline,
        which may move. After any error, stop the child: its next reply would be the wrong one.
        """
        replies: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        _in_background(_converse, self.process, request, read, replies)
        while True:
            try:
                reply, error = replies.get(timeout=_POLL)
            except Empty:
                if not self._life.is_alive():  # something outside its group holds the pipe open
                    raise EOFError from None
                if time.monotonic() > deadline():
                    raise TimeoutError from None
            else:
                if error:
                    raise error
                return reply

    def death(self) -> tuple[str, str] | None:
        """A verb and its detail, such as "ended" and "with status 3". None if it lives on."""
        try:
            status = self.process.wait(_GRACE)
        except TimeoutExpired:
            return None
        if status >= 0:
            return "ended", f"with status {status}"
        hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
        return "crashed", f"({signal.strsignal(-status)}{hint})"

    def last_output(self) -> str:
        """Stop it, and return the end of its stderr."""
        self.stop()
        self._drain.join(_GRACE)
        return self._stderr.decode(errors="replace")


def _start(group: Group, words: Sequence[str], **setting: Any) -> None:
    guard: Any = None
    if _POSIX:
        python = [sys.executable, "-IS", "-c", _GUARD]
        group.append(guard := Popen(python, 0, stdin=PIPE, stdout=DEVNULL, process_group=0))
    leader = guard and guard.pid
    group.append(
        Popen(words, stdin=PIPE, stdout=PIPE, stderr=PIPE, process_group=leader, **setting)
    )
    if guard:
        guard.stdin.write(b"%d" % group[-1].pid)


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _converse(process: Any, request: bytes, read: Read, replies: SimpleQueue[Any]) -> None:
    try:
        with suppress(OSError):  # it has died; its output will tell more
            process.stdin.write(request)
            process.stdin.flush()
        replies.put((read(process.stdout), None))
    except Exception as error:
        replies.put((None, error))


def _keep_tail(stream: Any, tail: bytearray) -> None:
    with stream:
        while chunk := os.read(stream.fileno(), 2**16):
            tail[:] = (tail + chunk)[-_TAIL:]


def _kill_after_death(group: Group) -> None:
    """What a dead child started may hold its stdout open, and make a crash look like a hang."""
    group[-1].wait()
    _kill(group)
    time.sleep(_GRACE)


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
        process.kill()  # it may have founded its own group just as we killed the guard's
        process.wait()
        for stream in filter(None, (process.stdin, process.stdout)):
            getattr(stream, "raw", stream).close()  # closing a buffer would wait for its reader
