"""Handing a port a checkpoint, and treating what it returns as a model."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import wraps
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import Finding, Stop, errored, skipped
from redkey_properties.engine.registry import Procedure, delegate, procedures_for
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.signatures import signature_of
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.ports.checkpoints.checkpoint import CheckpointSuite, DesignedCheckpoint
from redkey_properties.ports.checkpoints.suites import suite_of
from redkey_properties.ports.harness import calls
from redkey_properties.ports.oracles.oracle import Outline
from redkey_properties.subjects.base import Function
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model, Writer
from redkey_properties.subjects.port import Port
from redkey_spec.claim import Claim
from redkey_spec.errors import UsageError
from redkey_spec.results import Verdict

_WEIGHTS_STREAM = "designs"  # one for all claims, so that they see the same checkpoints
_KINDS: dict[tuple[str, ...], type[Model]] = {
    ("encoder",): Encoder,
    ("decoder",): Decoder,
    ("encoder", "decoder"): EncoderDecoder,
}


def suite_for(trial: Trial[Port]) -> CheckpointSuite:
    return trial.cached(_first_load)[0]


def ordinary_model(trial: Trial[Port]) -> Model:
    """What the port makes of the ordinary checkpoint."""
    return trial.cached(_first_load)[1]


def _first_load(trial: Trial[Port]) -> tuple[CheckpointSuite, Model]:
    """A port that turns out to have another head gets checkpoints with that one."""
    seed = replace(trial, stream=_WEIGHTS_STREAM).seed

    def load(port: Port) -> tuple[CheckpointSuite, Model]:
        suite = suite_of(port, seed, trial.options.profile == "thorough")
        with naming(checkpoint := suite.ordinary()):
            model = trial.cleanup.enter_context(loaded(trial, checkpoint))
        # The black-box claims of a port are about its `forward`.
        return suite, replace(model, step=None) if isinstance(model, Writer) else model

    port = trial.subject
    suite, model = load(port)
    free = port.task == "lm" and port.config is None and port.checkpoint is None
    free = free and len(suite.outline().stacks) == 1
    if free and (task := _evident_task(trial.for_subject(model), suite.ordinary())):
        return load(replace(port, task=task))
    return suite, model


def _evident_task(trial: Trial[Model], checkpoint: DesignedCheckpoint) -> str:
    """By the form of the output: class logits, one score for each row, or an answer's span."""
    outline, inputs = checkpoint.outline, checkpoint.inputs(())
    with suppress(Stop):  # the claims will meet this again, on a smaller input
        output = frameworks.unwrap(calls.forward(ModelCalls(trial), inputs, bare=True))
        shape = tuple(getattr(output, "shape", ()))
        rows, length = next(iter(inputs.values())).shape
        others = (outline.vocab_size, outline.width, length)  # one output, or one id for each
        if hasattr(output, "start_logits"):
            return "answer"
        if shape in ((rows,), (rows, 1)):
            return "score"
        if len(shape) == 2 and shape[1] not in others:
            return "classify"
    return ""


@contextmanager
def loaded(trial: Trial[Port], checkpoint: DesignedCheckpoint) -> Iterator[Model]:
    """The port on one checkpoint. The folder lasts as long as the block: a port may read lazily."""
    with ExitStack() as cleanup:
        folder = checkpoint.folder
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix=f"redkey-{checkpoint.name}-"))
            # A finalizer also runs at exit, should the block never end.
            cleanup.callback(
                weakref.finalize(checkpoint, shutil.rmtree, folder, ignore_errors=True)
            )
            checkpoint.write(folder)
        yield _load(trial, folder, checkpoint.outline)


def _load(trial: Trial[Port], folder: Path, outline: Outline) -> Model:
    port, forward = trial.subject, trial.call("load", str(folder))
    step = None
    if isinstance(forward, Model):  # such as a file's, which tells how it rounds
        arrays = port.arrays if forward.arrays == "numpy" else forward.arrays
        port = replace(port, precision=port.precision or forward.precision, arrays=arrays)
        if isinstance(forward, Writer) and isinstance(forward, _KINDS[tuple(outline.stacks)]):
            step = forward.step
        forward = forward.forward
    if callable(forward) and outline.head_width == 2 and not outline.pooled:
        forward = _with_spans_stacked(forward)
    try:
        return _as_model(port, forward, outline, step)
    except UsageError as error:
        raise Stop(errored(f"load must return a forward function. {error}")) from None


def _with_spans_stacked(forward: Function) -> Function:
    """The logits of an answer's start and end, each [B,T], become one output [B,T,2]."""

    @wraps(forward, updated=())
    def stacked(*given: Any, **named: Any) -> Any:
        output = forward(*given, **named)
        if hasattr(output, "start_logits"):
            output = output.start_logits, output.end_logits
        if isinstance(output, tuple) and [len(getattr(x, "shape", ())) for x in output] == [2, 2]:
            return np.stack([frameworks.to_numpy(logits) for logits in output], axis=-1)
        return output

    vars(stacked)["__signature__"] = signature_of(forward)  # a module's is that of its `forward`
    return stacked


@contextmanager
def naming(checkpoint: DesignedCheckpoint) -> Iterator[None]:
    """Whatever ends a case in this block says on which checkpoint."""
    try:
        yield
    except Stop as stop:
        raise Stop(on_checkpoint(checkpoint, stop.finding)) from None


def on_checkpoint(checkpoint: DesignedCheckpoint, finding: Finding) -> Finding:
    form = f", and config.json {checkpoint.form.about}" if checkpoint.form else ""
    finding = replace(finding, message=f"On {checkpoint.title}{form}: {finding.message}")
    if checkpoint.folder or finding.verdict is not Verdict.ERROR:
        return finding
    advice = (
        "Tensors are named as `save_pretrained` names them; `redkey export` writes examples. "
        "If the port takes only one size or one checkpoint, give it `config=` or `checkpoint=`; "
        "if it needs the weights of another head, `task=`."
    )
    return finding.plus(note=advice)


def _as_model(
    port: Port, forward: Function, outline: Outline, step: Function | None = None
) -> Model:
    facts: dict[str, Any] = {"layers": max(outline.stacks.values()), **outline.reach}
    if step:
        facts["step"] = step
    if port.fixed_start:
        facts |= {"fixed_start": True, "start_id": outline.start_id or 0}
    model = _KINDS[tuple(outline.stacks)](
        forward,
        vocab_size=outline.vocab_size,
        max_length=outline.max_length,
        precision=port.precision,
        arrays=port.arrays,
        special_ids=[
            i for i in (*port.special_ids, *outline.reserved_ids) if 0 <= i < outline.vocab_size
        ],
        **facts,
    )
    # A pad id alone would tell an `Encoder` to read padding from the ids.
    return replace(model, pad_id=outline.pad_id) if model.knows_padding else model


def _black_box_procedures(port: Port) -> dict[Claim, Procedure]:
    """The procedures of the port's kind of model, each tried on its ordinary model."""

    def on_ordinary_model(procedure: Procedure) -> Procedure:
        def run(trial: Trial[Port]) -> Finding:
            if suite_for(trial).ordinary().outline.pooled:
                return skipped("It needs an output for each token, and class logits are a row's.")
            model = ordinary_model(trial)
            reason = procedure.skip_reason(model)
            return skipped(reason) if reason else procedure.run(trial.for_subject(model))

        return Procedure(run, lambda _: "")

    # A claim that even the fullest `forward` can't meet, such as a cache's, is not about ports.
    outline = suite_of(port).outline()
    fullest = _as_model(port, _fullest_forward(outline), outline)
    procedures = procedures_for(fullest).items()
    return {
        claim: on_ordinary_model(procedure)
        for claim, procedure in procedures
        if not procedure.skip_reason(fullest)
    }


delegate(Port, _black_box_procedures)


def _fullest_forward(outline: Outline) -> Function:
    def forward() -> None: ...

    names = (*_KINDS[tuple(outline.stacks)].CALLS["forward"].given, *outline.arguments)
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(forward)["__signature__"] = Signature(parameters)
    return forward
