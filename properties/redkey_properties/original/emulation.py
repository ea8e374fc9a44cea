"""Running the original in another precision, on its own weights and its own device."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_impl.models import build
from redkey_properties.engine.findings import Stop
from redkey_properties.frameworks.lookups import uncompiled
from redkey_properties.inside.watching import (
    See,
    can_be_watched,
    modules_of,
    watched_modules,
    watched_ops,
)
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.ports.oracles.behind import has_the_references_weights
from redkey_properties.ports.oracles.oracle import is_routed
from redkey_properties.ports.oracles.reference import Float64Ops
from redkey_properties.reference.models import as_subject
from redkey_properties.reference.rounding import EMULATIONS
from redkey_spec.inputs import Floats, ModelInputs


class Emulation(ABC):
    routed: bool  # whether tokens choose among experts
    is_known = True  # whether all its steps are known to be emulated, as a library's are

    def __init__(self, original: ModelCalls, subject: ModelCalls) -> None:
        self.original, self.subject = original, subject

    def run(self, inputs: ModelInputs, precision: str, see: See | None = None) -> Floats:
        """Narrow outputs [B,T,K]. No precision means float64. `see` is shown each tensor."""
        return self.original.narrow(self.returned(inputs, precision, see), "forward", inputs)

    @abstractmethod
    def returned(self, inputs: ModelInputs, precision: str, see: See | None) -> Any: ...

    def gives(self, inputs: ModelInputs, outputs: Floats) -> bool:
        """A function may do more than call the model that it holds, or refuse float32."""
        with suppress(Stop):
            gaps = self.original.gap(outputs, self.run(inputs, "float32"))
            return bool(np.median(gaps) <= self.original.precision.ceiling)
        return False


class OfTorch(Emulation):
    def __init__(self, original: ModelCalls, subject: ModelCalls) -> None:
        super().__init__(original, subject)
        self._parts = modules_of(original.subject.forward)
        self.routed = is_routed(self._parts)
        library = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
        self.is_known = any(isinstance(part, library) for part in self._parts.values())

    def returned(self, inputs: ModelInputs, precision: str, see: See | None) -> Any:
        # Here, since it imports torch.
        from redkey_properties.ports.oracles.hf.arithmetic import computing_in

        with ExitStack() as stack:
            stack.enter_context(uncompiled())
            # Inside, such a buffer is taken as given. At the outputs it is part of the rounding.
            if see or precision == self.subject.precision.name:
                stack.enter_context(self._buffers_as_the_subject_stores_them())
            if see:
                stack.enter_context(watched_modules(self.original.subject.forward, see))
            stack.enter_context(computing_in(precision))
            return self.original.returned(inputs)

    @contextmanager
    def _buffers_as_the_subject_stores_them(self) -> Iterator[None]:
        """`model.half()` rounds the rotary frequencies too."""
        modules = modules_of(self.subject.subject.forward).values()
        theirs = (buffer for module in modules for buffer in module.buffers(recurse=False))
        coarse = {b.shape: b.dtype for b in theirs if b.is_floating_point() and b.itemsize == 2}
        with ExitStack() as restore:
            for part in self._parts.values():
                for name, buffer in list(part.named_buffers(recurse=False)):
                    if buffer.is_floating_point() and buffer.shape in coarse:
                        restore.callback(setattr, part, name, buffer)
                        setattr(part, name, buffer.to(coarse[buffer.shape]).to(buffer.dtype))
            yield


class OfTheReference(Emulation):
    def __init__(self, original: ModelCalls, subject: ModelCalls, function: str) -> None:
        """`function` is the reference's that the original's `forward` may be."""
        super().__init__(original, subject)
        self._function, self.routed = function, bool(original.subject.config.experts)
        self._model = build(original.subject.config, dict(original.subject.parameters or {}))

    def returned(self, inputs: ModelInputs, precision: str, see: See | None) -> Any:
        ops = EMULATIONS[precision]() if precision else Float64Ops()
        twin = as_subject(replace(self._model, ops=watched_ops(ops, see) if see else ops))
        if self._function not in twin.extras:
            return None
        given = (inputs.source, inputs.ids) if self.original.has_source else (inputs.ids,)
        offered = {name: getattr(inputs, name) for name in self.original.passed(inputs)}
        return self.original.trial.for_subject(twin).call(self._function, *given, **offered)


def emulation_of(
    original: ModelCalls, subject: ModelCalls, inputs: ModelInputs, outputs: Floats
) -> Emulation | None:
    """None for a black box, and for an original whose exact weights are lost."""
    model, candidates = original.subject, list[Emulation]()
    if original.precision.weight_bits or original.precision.shared_scales:
        return None
    if has_the_references_weights(model):
        candidates += (OfTheReference(original, subject, name) for name in ("forward", "task_head"))
    elif can_be_watched(original.subject.forward):
        candidates.append(OfTorch(original, subject))
    return next((each for each in candidates if each.gives(inputs, outputs)), None)
