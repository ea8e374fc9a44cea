"""One call of an operation or of its plain function, with or without a backward pass."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from redkey_properties.engine.findings import blaming_the_original
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.caller import KernelCaller
from redkey_properties.floats.gradients import outputs_in, pull_back
from redkey_properties.floats.strides import Layout
from redkey_properties.frameworks import as_numbers, import_optional
from redkey_properties.operations.case import Inputs
from redkey_properties.subjects.base import Function
from redkey_properties.subjects.operation import UPSTREAM, Operation

_MEANWHILE = "the arguments of another call"


def gradient_of(argument: str) -> str:
    return f"the gradient of {argument}"


class Calls(KernelCaller[Operation]):
    FUNCTION, SHAPE_KEYWORDS = "function", "sizes="

    def __init__(self, trial: Trial[Operation]) -> None:
        super().__init__(trial)
        self._forward: Function = self.subject.function
        self._backward: Function = self._with_gradients

    def returned(
        self, inputs: Inputs, layouts: dict[str, Layout] | None = None, name: str = "function"
    ) -> list[Any]:
        """The outputs, and with an upstream gradient then the gradients: arrays, if they are."""
        function = self._backward if UPSTREAM in inputs else self._forward
        return _arrays_in(self.run(name, function, inputs, layouts=layouts))

    def interrupted(self, inputs: Inputs, others: Inputs) -> list[Any]:
        """`returned`, with another call before its outputs are read and its gradients taken."""

        def call(meanwhile: Sequence[Any], *given: Any) -> Any:
            def function(*arguments: Any) -> Any:
                outputs = self.subject.function(*arguments)
                self.subject.function(*meanwhile)
                return outputs

            if UPSTREAM in inputs:
                return self._with_gradients(*given, function=function)
            return function(*given)

        meanwhile = [others[name] for name in self.subject.shapes]
        return _arrays_in(self.run("function", call, {_MEANWHILE: meanwhile} | inputs))

    def _with_gradients(self, *given: Any, function: Function | None = None) -> Sequence[Any]:
        subject, upstream = self.subject, given[-1]
        arrays = dict(zip(subject.shapes, given, strict=False))
        if subject.backward:
            # A copy for the forward pass, where it may overwrite what the backward pass reads.
            copies = (_copied(x) if subject.in_place else x for x in arrays.values())
            outputs = subject.function(*copies)
            gradient = upstream[0] if len(upstream) == 1 else tuple(upstream)
            return outputs, subject.backward(*arrays.values(), gradient)

        def forward(*varied: Any) -> Any:
            learned = dict(zip(subject.learned, varied, strict=True))
            return (function or subject.function)(*(arrays | learned).values())

        return pull_back(subject.arrays, forward, [arrays[x] for x in subject.learned], upstream)


def _arrays_in(returned: Any) -> list[Any]:
    return [x if (array := as_numbers(x)) is None else array for x in outputs_in(returned)]


def _copied(array: Any) -> Any:
    return array.clone() if hasattr(array, "clone") else array.copy()


def _compiled(function: Function) -> Function:
    """JAX would compile each of its steps for each shape, which takes several times as long."""
    compiled = import_optional("jax", "jax").jit(function)

    def call(*given: Any) -> Any:
        with suppress(Exception):  # it may branch on a value. Any other error will come again
            return compiled(*given)
        return function(*given)

    return call


class PlainCalls(Calls):
    def __init__(self, trial: Trial[Operation], precision: str, **changes: Any) -> None:
        subject, plain = trial.subject, trial.subject.against
        assert plain
        own: dict[str, Any] = {"function": plain, "backward": None}
        if isinstance(plain, Operation):
            own = {key: getattr(plain, key) for key in (*own, "arrays", "device", "in_place")}
        own |= {"against": None, "precision": precision, "gradients": subject.learned}
        super().__init__(trial.for_subject(replace(subject, **own | changes)))
        if self.subject.arrays == "jax":
            self._forward, self._backward = map(_compiled, (self._forward, self._backward))

    def __call__(self, inputs: Inputs) -> list[Any]:
        with blaming_the_original(), self._wide_enough():
            return self.returned(inputs, name="against")

    def _wide_enough(self) -> AbstractContextManager[Any]:
        """JAX has float64 only on request."""
        if (self.subject.arrays, self.subject.precision) != ("jax", "float64"):
            return nullcontext()
        jax = import_optional("jax", "jax")
        home = jax if hasattr(jax, "enable_x64") else import_optional("jax.experimental", "jax")
        return home.enable_x64(True)  # type: ignore[no-any-return]
