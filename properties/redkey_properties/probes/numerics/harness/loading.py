"""Handing a port a checkpoint, and treating what it returns as a model."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, Stop, errored, skipped
from redkey_properties.engine.registry import Probe, delegate, probes_for
from redkey_properties.probes.numerics.harness.checkpoint import DesignedCheckpoint
from redkey_properties.probes.numerics.harness.suite import CheckpointSuite
from redkey_spec.claim import Claim
from redkey_spec.configs.config import Config
from redkey_spec.configs.presets import tiny
from redkey_spec.errors import UsageError
from redkey_spec.results import Verdict
from redkey_spec.subjects.base import Function
from redkey_spec.subjects.models import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.subjects.port import Port

_WEIGHTS_STREAM = "designs"  # one for all claims, so that they see the same checkpoints
_KINDS: dict[tuple[str, ...], type[Model]] = {
    ("encoder",): Encoder,
    ("decoder",): Decoder,
    ("encoder", "decoder"): EncoderDecoder,
}


def suite_for(context: ProbeContext[Port]) -> CheckpointSuite:
    port, seed = context.subject, replace(context, stream=_WEIGHTS_STREAM).seed
    folder = None if port.checkpoint is None else Path(port.checkpoint)
    thorough = context.options.profile == "thorough"
    return CheckpointSuite(port.family, seed, thorough, port.size, folder)


@contextmanager
def loaded(context: ProbeContext[Port], checkpoint: DesignedCheckpoint) -> Iterator[Model]:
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
        try:
            yield _load(context, folder, checkpoint.config)
        except Stop as stop:
            raise Stop(_naming(checkpoint, stop.finding)) from None


def _load(context: ProbeContext[Port], folder: Path, config: Config) -> Model:
    returned = context.call("load", str(folder))
    forward = returned.forward if isinstance(returned, Model) else returned
    try:
        return _as_model(context.subject, forward, config)
    except UsageError as error:
        raise Stop(errored(f"load must return a forward function. {error}")) from None


def _naming(checkpoint: DesignedCheckpoint, finding: Finding) -> Finding:
    finding = replace(finding, message=f"On {title(checkpoint)}: {finding.message}")
    if checkpoint.folder or finding.verdict is not Verdict.ERROR:
        return finding
    advice = (
        "Tensors are named as `save_pretrained` names them; `redkey export` writes examples. "
        "If the port takes only one size or one checkpoint, give it `config=` or `checkpoint=`."
    )
    return finding.plus(note=advice)


def title(checkpoint: DesignedCheckpoint) -> str:
    config = checkpoint.config
    depth = " + ".join(map(str, config.stacks.values()))
    layers = "1 layer" if depth == "1" else f"{depth} layers"
    sizes = f"{layers}, width {config.width}, {config.heads} heads"
    return f"the checkpoint with {checkpoint.about} ({sizes})"


def _as_model(port: Port, forward: Function, config: Config) -> Model:
    ids = (*port.special_ids, config.pad_id)
    model = _KINDS[config.layout.stacks](
        forward,
        vocab_size=config.vocab_size,
        max_length=config.max_length,
        layers=max(config.stacks.values()),
        precision=port.precision,
        arrays=port.arrays,
        special_ids=[i for i in map(config.token, ids) if i is not None],
    )
    # A pad id alone would tell an `Encoder` to read padding from the ids.
    if model.knows_padding and config.pad_id in model.special_ids:
        return replace(model, pad_id=config.pad_id)
    return model


def ordinary_model(context: ProbeContext[Port]) -> Model:
    """What the port makes of the ordinary checkpoint. Take it with `context.cached`."""
    return context.cleanup.enter_context(loaded(context, suite_for(context).ordinary()))


def _black_box_probes(port: Port) -> dict[Claim, Probe]:
    """The probes of the port's kind of model, each tried on its ordinary model."""

    def on_ordinary_model(probe: Probe) -> Probe:
        def run(context: ProbeContext[Port]) -> Finding:
            model = context.cached(ordinary_model)
            reason = probe.skip_reason(model)
            return skipped(reason) if reason else probe.run(context.for_subject(model))

        return Probe(run, lambda _: "")

    # A claim that even the fullest `forward` can't meet, such as a cache's, is not about ports.
    config = port.size or tiny(port.family)
    fullest = _as_model(port, _fullest_forward(config), config)
    probes = probes_for(fullest).items()
    return {
        claim: on_ordinary_model(probe) for claim, probe in probes if not probe.skip_reason(fullest)
    }


delegate(Port, _black_box_probes)


def _fullest_forward(config: Config) -> Any:
    if len(config.stacks) == 2 and config.layout.positions == "relative_bias":
        return lambda source, target, source_keep, keep: None
    if len(config.stacks) == 2:
        return lambda source, target, source_keep, keep, positions: None
    if config.segments > 1:
        return lambda ids, keep, positions, segments: None
    return lambda ids, keep, positions: None
