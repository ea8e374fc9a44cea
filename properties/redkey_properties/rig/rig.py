"""A model on the bench: stages scenes, runs them, and measures how far outputs moved."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.findings import Finding, Stop, failed
from redkey_properties.rig import scenes
from redkey_properties.rig.budget import budget_for
from redkey_properties.rig.reading import read_outputs
from redkey_properties.rig.scenes import Floats, Ids, Inputs, Mask, Scene
from redkey_properties.trial import Trial
from redkey_spec.model_subjects import Encoder, EncoderDecoder, Model
from redkey_spec.precision import PRECISIONS, Precision


@dataclass(frozen=True)
class Gauge:
    """What a first look at a model shows."""

    precision: Precision
    width: int
    banned: Mask  # [D], logits pinned far below the rest, which would drown them
    ban: Floats  # [banned], below which such a logit still counts as banned
    scale: float  # the RMS of a typical output
    first: tuple[Inputs, Floats]  # the first input of all, which no other came before


class Rig:
    """`forward`, or an encoder-decoder's `encode`, which is then treated as an encoder."""

    def __init__(self, trial: Trial[Model], function: str = "forward") -> None:
        self.trial, self.model, self.function = trial, trial.subject, function
        self.causal = function == "forward" and not isinstance(self.model, Encoder)
        self.has_source = function == "forward" and isinstance(self.model, EncoderDecoder)
        self.budget = trial.shared(budget_for)
        self.spent = 0.0
        self.allowance = self.budget.share / 6  # for one scene
        self.steadied = False  # whether every call starts from the same random state
        self.tried: list[Scene] = []
        self.doubt: Finding | None = None  # the first thing that could not be decided
        self.rounding = 0.0  # the largest difference that was put down to rounding
        self.replays = 0  # how many movements were replayed without proving a leak

    def names(self, argument: str) -> bool:
        return self.model.names(self.function, argument)

    @cached_property
    def sides(self) -> tuple[str, ...]:
        """The kinds of padding that the model can be told about."""
        in_ids = isinstance(self.model, Encoder) and self.model.pad_id is not None
        if not (in_ids or self.names("keep") or self.names("source_keep")):
            return ()
        side = self.model.padding
        return ("right", "left", "mixed") if side == "both" else (side,)

    def rounds(self, scene: Scene, least: int = 1) -> int:
        """How many calls of this size one scene can afford."""
        return max(least, int(self.allowance / self.cost(scene)))

    @property
    def small(self) -> bool:
        return self.budget.size < 10_000_000

    @property
    def patience(self) -> int:
        """How many draws make silence telling. A small model may attend to one token at a time."""
        return 96 if self.small else 12

    @property
    def full_attention(self) -> int:
        """The longest row in which neither a declared window nor a chunk hides a token."""
        model = self.model
        return min(filter(None, (model.window, model.chunk, model.max_length)))

    def cost(self, scene: Scene) -> float:
        return self.budget.cost(scene.rows, max(scene.length, scene.source))

    def generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.trial.seed, *key])

    def tokens(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Ids:
        """Ordinary ids, with the two ends of the vocabulary favoured."""
        ordinary = self.trial.ordinary_ids
        index = rng.integers(-len(ordinary) // 16, len(ordinary) * 17 // 16, size=shape)
        return np.take(ordinary, index, mode="clip")

    def stage(self, scene: Scene) -> Inputs:
        layout, draw = self.generator(0, scene.layout), self.generator(1, scene.layout, scene.draw)
        side = scene.padding
        source_side = side if self.names("source_keep") else "none"
        source_keep = scenes.padded(layout, scene, scene.source, source_side)
        if self.has_source and side != "none":  # a target is padded on the right
            side = "right" if self.names("keep") else "none"
        keep = scenes.padded(layout, scene, scene.length, side)
        documents = scenes.runs(layout, keep, scene.documents)
        ids, source = (self._filled(draw, real) for real in (keep, source_keep))

        # An argument with a default is left out, unless the input can't be understood without it.
        needed = {
            "keep": not keep.all(),
            "source_keep": not (source_keep if self.has_source else keep).all(),
            "positions": not keep[:, 0].all() or scene.documents > 1,
            "documents": scene.documents > 1,
            "prefix": scene.prefix > 0,
        }
        return Inputs(
            ids=ids,
            keep=keep,
            segments=scenes.runs(layout, keep, 2 if self.names("segments") else 1),
            documents=documents,
            positions=scenes.positions_of(keep, documents),
            source=source,
            source_keep=source_keep,
            prefix=scene.prefix,
            optional=(*scene.optional, *(name for name in needed if needed[name])),
        )

    def _filled(self, rng: np.random.Generator, keep: Mask) -> Ids:
        ids = self.tokens(rng, keep.shape)
        return ids if self.model.pad_id is None else np.where(keep, ids, self.model.pad_id)

    def vary(self, inputs: Inputs, rng: np.random.Generator, **where: Mask) -> Inputs:
        """Other ordinary tokens in the marked slots of `ids` or `source`."""
        ordinary = self.trial.ordinary_ids
        changes: dict[str, Any] = {}
        for name, marked in where.items():
            old = getattr(inputs, name)
            index = np.searchsorted(ordinary, old) + rng.integers(1, len(ordinary), old.shape)
            changes[name] = np.where(marked, ordinary[index % len(ordinary)], old)
        return replace(inputs, **changes)

    def call(self, function: str, inputs: Inputs, *given: Any, **instead: Any) -> Any:
        """Call a function with the arguments that it needs, and those that are switched on."""
        offers = vars(inputs) | instead
        arguments = {
            name: offers[name]
            for name, needed in self.model.extras[function].items()
            if needed or name in inputs.optional
        }
        rows, length = inputs.ids.shape
        self.spent += self.budget.cost(rows, max(length, inputs.source.shape[1]))
        with frameworks.seeded(0) if self.steadied else nullcontext():
            return self.trial.call(function, *given, **arguments)

    def returned(self, inputs: Inputs) -> Any:
        if self.has_source:
            return self.call("forward", inputs, inputs.source, inputs.ids)
        return self.call(self.function, inputs, inputs.ids, source_keep=inputs.keep)

    def raw(self, inputs: Inputs) -> Floats:
        """Outputs [B,T,D] as the model gave them."""
        return read_outputs(self.returned(inputs), self.function, *inputs.ids.shape)

    def run(self, inputs: Inputs) -> Floats:
        """Outputs [B,T,D] that are fit to compare."""
        _ = self.gauge  # the first look must come first
        return self.cleaned(self.raw(inputs), inputs)

    def exercise(self, scene: Scene) -> None:
        """Stop the probe unless a scene's outputs are well formed and finite."""
        self.run(self.stage(scene))

    def cleaned(self, outputs: Floats, inputs: Inputs) -> Floats:
        """Zero what is never judged, and stop at whatever else is not a finite number."""
        if outputs.shape[2] != self.gauge.width:
            widths = f"{outputs.shape[2]} wide here, and {self.gauge.width} wide before"
            raise Stop(failed(f"Outputs are {widths}.", inputs.show()))
        outputs[~inputs.keep] = 0
        banned = outputs[..., self.gauge.banned]
        outputs[..., self.gauge.banned] = np.where(banned <= self.gauge.ban, 0, banned)
        if not (finite := np.isfinite(outputs)).all():
            row, slot, column = np.argwhere(~finite)[0].tolist()
            token, value = inputs.ids[row, slot], outputs[row, slot, column]
            message = f"Output {slot} of row {row}, at id {token}, holds {value}."
            raise Stop(failed(message, inputs.show(marked=(slot,), about=row)))
        return outputs

    def run_both(self, one: Inputs, other: Inputs) -> tuple[Floats, Floats]:
        """Two inputs of one shape, under the same rounding as far as that can be arranged."""
        if not self.precision.shared_scales:
            return self.run(one), self.run(other)
        first, second = np.split(self.run(one.above(other)), 2)
        return first, second

    def gap(self, one: Floats, other: Floats) -> Floats:
        """How far apart two outputs [..., D] are, relative to their size: [...]."""
        gaps = _rms(one - other)
        return gaps / np.maximum(_rms(one), self.gauge.scale) if gaps.any() else gaps

    @cached_property
    def gauge(self) -> Gauge:
        return self.trial.shared(_first_look, self.function)

    @property
    def precision(self) -> Precision:
        return self.gauge.precision

    def small_scene(self, length: int, rows: int = 1, draw: int = 0) -> Scene:
        """An unpadded scene, cut down to what the model accepts."""
        length = min(length, self.model.max_length)
        return Scene(length, rows, source=min(length, 5) * self.has_source, draw=draw)


def _rms(values: Floats) -> Floats:
    squares = np.einsum("...d,...d->...", values, values)
    if not np.isfinite(squares).all():  # float32 overflows on outputs beyond 1e19
        squares = np.einsum("...d,...d->...", values, values, dtype=np.float64)
    return np.asarray(np.sqrt(squares / values.shape[-1]))


def _first_look(trial: Trial[Model], function: str) -> Gauge:
    rig = Rig(trial, function)
    inputs = rig.stage(rig.small_scene(8))
    # A library's very first call may round otherwise: torch's first tanh can be 5e-5 off.
    rig.returned(inputs)
    returned = frameworks.unwrap(rig.returned(inputs))
    outputs = read_outputs(returned, function, *inputs.ids.shape)  # [1,T,D]
    usable = np.where(np.isfinite(outputs[0]), outputs[0], 0)
    pinned = (outputs[0] == outputs[0, 0]).all(axis=0)
    banned = pinned & (outputs[0, 0] < -100 * abs(usable[:, ~pinned]).max(initial=0))
    banned &= (~pinned).sum() > 1  # a model with one logit left chooses nothing
    usable[:, banned] = 0
    declared = trial.subject.precision or _precision_of(frameworks.dtype_name(returned), usable)
    scale = float(np.median(_rms(usable))) or 1.0
    ban = outputs[0, 0, banned] / 2
    return Gauge(PRECISIONS[declared], outputs.shape[2], banned, ban, scale, (inputs, outputs))


def _precision_of(dtype: str, outputs: Floats) -> str:
    """The output's dtype, or the shorter one that it was evidently widened from."""
    mantissas = np.unique(np.frexp(outputs)[0])
    if len(mantissas) > 32 and (outputs % 1).any():
        for name, bits in (("bfloat16", 8), ("float16", 11)):
            if not (mantissas * 2**bits % 1).any():
                return name
    return dtype if dtype in ("float64", "float16", "bfloat16") else "float32"
