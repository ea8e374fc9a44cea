"""Tracebacks that show the user's code, without ours or torch's."""

import re
import traceback
from collections.abc import Sequence

_MOST_FRAMES = 30
_MOST_DUMPED = 20  # frames, which leaves room for what was printed before them
# Between two of the user's frames, torch has only its hooks, decorators and compiler.
_TORCH = re.compile(r"[/\\](site|dist)-packages[/\\]torch[/\\]")
_DUMPED_FRAME = re.compile(r' +File ".*", line \d+ in ')
_OUR_FRAME = re.compile(
    r'(?m)^ +File ".*[/\\](redkey(.(api|own|targets|workers))?|redkey_properties.*)[/\\]\w+\.py", '
)
_CALLER_OF_CLAIM = re.compile(r'(?m)^ +File ".*[/\\]redkey.own.property\.py", ')


def headline(error: BaseException) -> str:
    """Such as `IndexError: index out of range`, on one short line."""
    first_line = next(iter(str(error).splitlines()), "")
    return f"{type(error).__name__}: {first_line:.300}".removesuffix(": ")


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not redkey's or the import system's."""
    frame = error.__traceback__
    while frame and _is_machinery(frame.tb_frame.f_globals.get("__name__", "")):
        frame = frame.tb_next
    whole = traceback.TracebackException(type(error), error, frame, compact=True)
    chain = [whole]
    while chain:
        link = chain.pop()
        link.stack = without_torch(link.stack)
        chain += filter(None, [link.__cause__, link.__context__, *(link.exceptions or ())])
    return "".join(whole.format())[-8000:].strip()


def without_torch(frames: Sequence[traceback.FrameSummary]) -> traceback.StackSummary:
    """The innermost frames, less torch's. The one that raised stays, whoever's it is."""
    callers = [frame for frame in frames[:-1] if not _TORCH.search(frame.filename)]
    return traceback.StackSummary.from_list([*callers, *frames[-1:]][-_MOST_FRAMES:])


def _is_machinery(module: str) -> bool:
    ours = ("redkey", "redkey_properties", "redkey_spec")
    return module.partition(".")[0] in (*ours, "importlib", "contextlib")


def users_part_of_dump(output: str) -> str:
    """A dead process's last output, which may end in faulthandler's stack, innermost first."""
    # An own claim's frames lie beyond those of ours through which it calls its subject.
    ours = _CALLER_OF_CLAIM.search(output) or _OUR_FRAME.search(output)
    lines = output[: ours.start() if ours else None].strip().splitlines()
    lines = [line for line in lines if not _OUR_FRAME.match(line)]
    frames = [index for index, line in enumerate(lines) if _DUMPED_FRAME.match(line)]
    callers = [index for index in frames[1:] if not _TORCH.search(lines[index])]
    hidden = {*frames[1:]} - {*callers[: _MOST_DUMPED - 1]}
    shown = [line[:300] for index, line in enumerate(lines) if index not in hidden]
    return "\n".join(shown[-25:])
