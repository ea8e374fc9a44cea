"""Subjects in any language: a program that speaks docs/protocol.md on stdin and stdout."""

import random
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from redkey_properties.adapters.process import wire
from redkey_properties.processes.child import Child
from redkey_properties.subjects import attention, batches, data, learner, models, port, sampler
from redkey_properties.subjects.base import Subject
from redkey_spec.errors import UsageError, suggest

Command = str | Sequence[str | Path]

_MOST_HANGS = 3  # each costs a whole timeout, so a function gets no more
_LEAST_TO_START = 60  # seconds: a program may load its weights before it greets
_KINDS: dict[str, type[Subject]] = {
    kind.__name__: kind
    for kind in (
        *(models.Decoder, models.Encoder, models.EncoderDecoder, learner.Learner, port.Port),
        *(attention.Attention, sampler.Sampler),
        *(batches.Batches, data.Denoiser, data.Loss, data.Masker, data.NextTokenBatcher),
        *(data.PairSampler, data.SpanCorrupter),
    )
}


def from_process(command: Command, timeout: float = 120) -> list[Subject]:
    """The subjects that a program declares. `timeout` bounds one call, in seconds.

    A command in one string is split as a shell would split it, but no shell is involved.
    """
    if not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    program = Program(_words(command), timeout)
    try:
        return [_subject(declaration) for declaration in program.start()]
    except BaseException as error:
        program.stop()
        if isinstance(error, OSError | UsageError):
            raise UsageError(f"Can't load {shlex.join(program.words)}: {error}") from None
        raise


def stop(subjects: Iterable[Subject]) -> None:
    """End the programs behind any of these subjects. A later call starts its program again."""
    for subject in subjects:
        for value in vars(subject).values():
            if isinstance(value, Remote):
                value.program.stop()
            elif isinstance(value, Subject):  # such as its original
                stop([value])


def _words(command: Command) -> list[str]:
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise UsageError(f"Can't split {command!r} into words: {error}.") from None
    if not words:
        raise UsageError('The command is empty. Give one, as in "exec:node model.js".')
    return words


def _subject(declaration: wire.Message) -> Subject:
    keywords: dict[str, Any] = {  # a batcher's loss may be a subject of its own
        key: _subject(value) if isinstance(value, dict) and "kind" in value else value
        for key, value in declaration.items()
    }
    stated = str(keywords.pop("kind", ""))
    if not (kind := _KINDS.get(stated)):
        raise UsageError(f"There is no kind of subject {stated!r:.40}. {suggest(stated, _KINDS)}")
    if keywords.get("arrays", "numpy") != "numpy":
        raise UsageError("A program is handed bytes, so it can't declare arrays.")
    for name, call in kind.CALLS.items():
        if isinstance(function := keywords.get(name), Remote):
            # Python would let these slips pass, and the claims that they affect would be skipped.
            names, count = list(function.__signature__.parameters), len(call.given)
            if tuple(names[:count]) != call.given:
                raise UsageError(f"The parameters of {name} must begin {', '.join(call.given)}.")
            for extra in set(names[count:]) - set(call.offered):
                raise UsageError(f"{name} can't be given {extra!r}. {suggest(extra, call.offered)}")
    try:
        return kind(**keywords)
    except TypeError as error:
        raise UsageError(str(error).replace(".__init__()", " is")) from None


@dataclass(eq=False)
class Handle:
    """Stands for something that the program holds, such as a cache."""

    number: int


class Program:
    """A command, which is started again whenever it has had to be ended."""

    def __init__(self, words: list[str], timeout: float) -> None:
        self.words, self.timeout, self.folder = words, timeout, str(Path.cwd())
        self.child: Child | None = None
        self.hangs: Counter[str] = Counter()

    def start(self) -> list[wire.Message]:
        """Start the program, and read the subjects in its greeting."""
        try:
            self.child = Child(self.words, self.folder)
        except OSError as error:
            raise OSError(f"{self.words[0]} can't be run ({error.strerror}).") from None
        self.calls = 0
        self.issued: set[int] = set()
        self.handles: WeakValueDictionary[int, Handle] = WeakValueDictionary()
        greeting = self._exchange(b"", max(self.timeout, _LEAST_TO_START))
        version, subjects = greeting.get("protocol"), greeting.get("subjects")
        if version != wire.VERSION:
            raise self._failure(
                f'greeted with "protocol": {version!r:.20}, but this redkey speaks {wire.VERSION}'
            )
        if not isinstance(subjects, list) or {type(item) for item in subjects} != {dict}:
            raise self._failure('must greet with "subjects": a list of one or more objects')
        return subjects

    def running(self) -> Child:
        if self.child is None or not self.child.stop.alive:
            self.start()
        assert self.child
        return self.child

    def stop(self) -> None:
        self.hangs.clear()
        if self.child:
            self.child.stop()

    def call(self, function: str, arguments: wire.Message) -> Any:
        if self.hangs[function] >= _MOST_HANGS:
            raise TimeoutError(f"The program has hung {_MOST_HANGS} times, so it was not asked.")
        try:
            self.running()
            reply = self._exchange(self._request(function, arguments), self.timeout)
        except TimeoutError:
            self.hangs[function] += 1
            raise
        if reply.get("id") != self.calls or ("value" in reply) == ("error" in reply):
            due = f'"id": {self.calls} and either "value" or "error"'
            raise self._failure(f"printed {reply!r:.100}, where a reply with {due} was due")
        if "error" in reply:
            raise ChildProcessError(f"{reply['error']!s:.4000}")
        return reply["value"]

    def _exchange(self, request: bytes, timeout: float) -> wire.Message:
        """Send a request and read the reply. Whatever goes wrong ends the program."""
        assert self.child
        read, deadline = partial(wire.read, revive=self._revive), time.monotonic() + timeout
        try:
            return dict(self.child.exchange(request, read, lambda: deadline))
        except TimeoutError:
            how = f"did not answer within {timeout:g} s (is its stdout flushed?)"
            raise self._failure(how, TimeoutError) from None
        except EOFError:
            how = " ".join(self.child.death() or ["closed its stdout"])
            raise self._failure(f"{how} before it had answered") from None
        except Exception as error:
            raise self._failure(f"printed {error}") from None
        except BaseException:  # such as Ctrl-C
            self.child.stop()
            raise

    def _failure(self, how: str, kind: type[OSError] = ChildProcessError) -> OSError:
        """End the program, and say what it did and what it last wrote to stderr."""
        assert self.child
        tail = "\n".join(self.child.last_output()[-4000:].splitlines()[-25:]).strip()
        ending = f"\nThe end of its stderr:\n{tail}" if tail else ""
        return kind(f"The program {how}.{ending}")

    def _request(self, function: str, arguments: wire.Message) -> bytes:
        def sendable(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: sendable(item) for key, item in value.items()}
            if isinstance(value, list) and not all(isinstance(item, int) for item in value):
                return [sendable(item) for item in value]
            if isinstance(value, Handle) and self.handles.get(value.number) is not value:
                raise ChildProcessError("This state was lost when the program was ended.")
            return {"handle": value.number} if isinstance(value, Handle) else value

        request = {"function": function, "arguments": sendable(arguments)}
        released = self.issued - set(self.handles)
        self.issued -= released
        self.calls += 1
        seed = random.getrandbits(32)  # the runner seeds this generator, so a run repeats
        return wire.encode({"id": self.calls, **request, "seed": seed, "release": sorted(released)})

    def _revive(self, value: wire.Message) -> Any:
        if "function" in value:
            return Remote(self, value["function"], value.get("parameters"))
        if "handle" not in value:
            return value
        if type(number := value["handle"]) is not int:
            raise wire.Garbled(f"the handle {number!r:.40}, which is no whole number")
        self.issued.add(number)
        return self.handles.setdefault(number, Handle(number))


class Remote:
    """One of a program's functions, with the signature that the program declared for it."""

    def __init__(self, program: Program, name: Any, parameters: Any) -> None:
        self.program, self.child, self.name = program, program.child, name
        self.origin: tuple[Remote, wire.Message] | None = None  # the call that returned it
        try:
            if not isinstance(name, str) or not isinstance(parameters, list):
                raise ValueError('it needs a name, and a list of "parameters"')
            self.__signature__ = Signature([_parameter(str(word)) for word in parameters])
        except (ValueError, IndexError) as error:
            raise wire.Garbled(f"a faulty function {name!r:.40}: {error!s:.100}") from None

    def __call__(self, *given: Any, **offered: Any) -> Any:
        arguments = self.__signature__.bind(*given, **offered).arguments
        if self.origin and self.child is not self.program.running():
            maker, recipe = self.origin  # such as a port's `load`: the new child must repeat it
            self.name, self.child = maker(**recipe).name, self.program.child
        value = self.program.call(self.name, arguments)
        if isinstance(value, Remote):
            value.origin = self, arguments
        return value


def _parameter(word: str) -> Parameter:
    """One that ends in a question mark may be left out."""
    default = None if word.endswith("?") else Parameter.empty
    return Parameter(word.removesuffix("?"), Parameter.POSITIONAL_OR_KEYWORD, default=default)
