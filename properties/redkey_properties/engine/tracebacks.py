"""Tracebacks that show the user's code and none of ours."""

import re
import traceback


def headline(error: BaseException) -> str:
    """Such as `IndexError: index out of range`, on one short line."""
    first_line = next(iter(str(error).splitlines()), "")
    return f"{type(error).__name__}: {first_line:.300}".removesuffix(": ")


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not redkey's or the import system's."""
    frame = error.__traceback__
    while frame and _is_machinery(frame.tb_frame.f_globals.get("__name__", "")):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame, limit=-30))[-8000:].strip()


def _is_machinery(module: str) -> bool:
    ours = ("redkey", "redkey_properties", "redkey_spec")
    return module.partition(".")[0] in (*ours, "importlib", "contextlib")


def users_part_of_dump(output: str) -> str:
    """A dead process's last output, which may end in faulthandler's stack, innermost first."""
    # An own claim's frames lie beyond those of the wrapper through which it calls its subject.
    folders = "redkey|redkey.own(?!.numpy_subject)|redkey_properties.*"
    ours = re.search(rf'^ +File ".*[/\\]({folders})[/\\]\w+\.py", line \d+ in ', output, re.M)
    lines = output[: ours.start() if ours else None].strip().splitlines()
    return "\n".join(line[:300] for line in lines[-25:])
