"""Filling a case with tokens, and running a model on them."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.cases import Caller, Index
from redkey_properties.engine.findings import OutOfMemory, Stop
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import Gap, rms
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.formats import precision_of
from redkey_properties.frameworks.products import Products, coarsest, products_during
from redkey_properties.models.harness.answers import answers_of, as_question
from redkey_properties.models.harness.budget import SMALL, Budget
from redkey_properties.models.harness.case import (
    ModelCase,
    Stream,
    numbered_runs,
    padded,
    positions_of,
)
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.folding import folded
from redkey_properties.models.harness.outputs import at_each_slot, in_place, read_outputs
from redkey_properties.subjects.base import compiles_each_shape
from redkey_properties.subjects.models import EncoderDecoder, Model, Writer
from redkey_spec.claims import padding
from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Floats, Ids, Mask, ModelInputs
from redkey_spec.precision import PRECISIONS, Precision
from redkey_spec.relations import Moved, Relation, Same, Unmoved

_FEWEST_IN_MEMORY = 64  # tokens: a call that small runs out by a bug, or leaves nothing to try
_BAN = 100  # times the largest other logit: no model learns one so low, so it was set


@dataclass(frozen=True)
class OutputProfile:
    """What a first look at a model shows."""

    precision: Precision
    width: int
    banned: Mask  # [D], logits pinned far below the rest, which would drown them
    ban: Floats  # [banned], below which such a logit still counts as banned
    scale: float  # the RMS of a typical output
    first: tuple[ModelInputs, Floats]  # the first input of all, which no other came before

    @property
    def minus_infinite(self) -> Mask:
        """[D]"""
        return np.asarray(self.banned & np.isinf(self.first[1][0, 0]))


class ModelCalls(Caller[Model]):
    """Runs `forward`, or an encoder-decoder's `encode`, which is then treated as an encoder."""

    def __init__(
        self,
        trial: Trial[Model],
        function: str = "forward",
        seeded: bool = False,
        afresh: bool = False,
    ) -> None:
        """If `seeded`, every call starts from the same state of the global random generators.

        Claims share the model's answers, and on a large model each case's tokens too. One that is
        about what a model remembers goes `afresh`: its tokens are its own, and it always asks.
        """
        super().__init__(trial)
        self.function, self.seeded, self.afresh = function, seeded, afresh
        self.answers = trial.cached(answers_of)
        self.causal = function == "forward" and isinstance(self.subject, Writer)
        self.has_source = function == "forward" and isinstance(self.subject, EncoderDecoder)
        # The first slot of `ids` whose token may be chosen. A fixed start token comes before it.
        self.first_free = int(self.has_source and getattr(self.subject, "fixed_start", False))
        self.budget = trial.cached(_budget)
        self.few_shapes = trial.cached(_few_shapes)
        self._spent = 0.0
        self._changed: tuple[ModelInputs, Floats] | None = None  # what the latest change began at

    @property
    def spent(self) -> float:
        """The nominal cost of its calls so far."""
        return self._spent

    @property
    def may_recall(self) -> bool:
        return self.answers.trusted

    def accepts(self, argument: str) -> bool:
        return self.subject.accepts(self.function, argument)

    @cached_property
    def sides(self) -> tuple[str, ...]:
        """The kinds of padding that the model can be told about."""
        of_encoder = self.function == "encode"
        told = self.subject.extras["encode"] if of_encoder else self.subject.knows_padding
        if not told:
            return ()
        side = self.subject.padding
        return ("right", "left", "mixed") if side == "both" else (side,)

    @property
    def small(self) -> bool:
        return self.budget.size < SMALL

    @property
    def full_attention(self) -> int:
        """The longest row in which neither a declared window nor a chunk hides a token."""
        model = self.subject
        return min(filter(None, (model.window, model.chunk, model.max_length)))

    def cost(self, case: ModelCase) -> float:
        return self.budget.cost(case.rows, max(case.length, case.source))

    def generator(self, stream: Stream, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.trial.seed, stream, *key])

    def tokens(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Ids:
        """Ordinary ids, with the two ends of the vocabulary favoured."""
        ordinary = self.trial.ordinary_ids
        index = rng.integers(-len(ordinary) // 16, len(ordinary) * 17 // 16, size=shape)
        return np.take(ordinary, index, mode="clip")

    def inputs(self, case: ModelCase) -> ModelInputs:
        # Each claim has tokens of its own where that is cheap.
        shared = not self.afresh and (not self.small or self.cost(case) > self.budget.share)
        seed = self.trial.common_seed if shared else self.trial.seed
        layout = np.random.default_rng([seed, Stream.LAYOUT, case.layout])
        draw = np.random.default_rng([seed, Stream.TOKENS, case.layout, case.draw])
        side = case.padding
        source_side = side if self.accepts("source_keep") else "none"
        source_keep = padded(layout, case, case.source, source_side)
        if self.has_source and side != "none":  # a target is padded on the right
            side = "right" if self.accepts("keep") else "none"
        keep = padded(layout, case, case.length, side)
        documents = numbered_runs(layout, keep, case.documents)
        ids, source = self._tokens_of(case, draw, keep, source_keep)

        # An argument with a default is left out, unless the input can't be understood without it.
        needed = {
            "keep": not keep.all(),
            "source_keep": not (source_keep if self.has_source else keep).all(),
            "positions": not keep[:, 0].all() or case.documents > 1,
            "documents": case.documents > 1,
            "prefix": case.prefix > 0,
        }
        if case.ends_with is not None:
            ids[:, -1] = source[:, -1:] = case.ends_with
        inputs = ModelInputs(
            ids=self.with_start(ids),
            keep=keep,
            segments=numbered_runs(layout, keep, 2 if self.accepts("segments") else 1),
            documents=documents,
            positions=positions_of(keep, documents),
            source=source,
            source_keep=source_keep,
            prefix=case.prefix,
            optional=(*case.optional, *(name for name in needed if needed[name])),
        )
        if case.start:
            inputs = inputs.at(inputs.positions + case.start)
        if shared:
            self.answers.expect_again(inputs)
        return inputs

    def _tokens_of(self, case: ModelCase, rng: np.random.Generator, *keeps: Mask) -> Iterator[Ids]:
        """The ids, and the source."""
        alphabet = self.tokens(rng, (case.alphabet,))
        for side, keep in enumerate(keeps):
            if case.tokens:
                ids = np.array(case.tokens[side], np.int64).reshape(keep.shape)
            else:
                ids = (
                    rng.choice(alphabet, keep.shape)
                    if case.alphabet
                    else self.tokens(rng, keep.shape)
                )
            yield ids if self.subject.pad_id is None else np.where(keep, ids, self.subject.pad_id)

    def with_start(self, ids: Ids) -> Ids:
        """The ids, beginning with the start token if that is fixed."""
        if not self.first_free:
            return ids
        assert isinstance(self.subject, EncoderDecoder)
        return np.hstack([np.full_like(ids[:, :1], self.subject.start_id), ids[:, 1:]])

    def others(self, inputs: ModelInputs, rng: np.random.Generator | None) -> ModelInputs:
        """With another ordinary token in every slot but a fixed start: at random, or the next."""
        ordinary = self.trial.ordinary_ids

        def other(old: Ids) -> Ids:
            ahead = rng.integers(1, len(ordinary), old.shape) if rng else 1
            return np.take(ordinary, np.searchsorted(ordinary, old) + ahead, mode="wrap")

        source = other(inputs.source) if self.has_source else inputs.source
        return replace(inputs, ids=self.with_start(other(inputs.ids)), source=source)

    def vary(
        self,
        inputs: ModelInputs,
        rng: np.random.Generator,
        ids: Mask | bool = False,
        source: Mask | bool = False,
    ) -> ModelInputs:
        return inputs.changed(self.others(inputs, rng), ids, source)

    def call(
        self, function: str, inputs: ModelInputs, *given: Any, steps: int = 0, **instead: Any
    ) -> Any:
        """Call a function with the arguments that it needs, and those that are switched on.

        `steps` is the number of tokens that it will write.
        """
        self._spend(inputs, steps)
        arguments = self._arguments(function, inputs, instead)
        try:
            with frameworks.seeded(0) if self.seeded else nullcontext():
                return self.trial.call(function, *given, **arguments)
        except OutOfMemory as stop:
            if (tokens := max(inputs.ids.size, inputs.source.size)) <= _FEWEST_IN_MEMORY:
                raise Stop(stop.as_an_error) from None
            self.ran_out(tokens)
            raise

    def ran_out(self, tokens: int) -> None:
        """Of memory. All later calls are smaller."""
        self.budget.too_many = min(tokens, self.budget.too_many or tokens)

    def passed(self, inputs: ModelInputs) -> list[str]:
        """The names of the arguments that its function gets beside the ids."""
        return list(self._arguments(self.function, inputs, {}))

    def _arguments(
        self, function: str, inputs: ModelInputs, instead: dict[str, Any]
    ) -> dict[str, Any]:
        offers = vars(inputs) | instead
        return {
            name: offers[name]
            for name, needed in self.subject.extras[function].items()
            if needed or name in inputs.optional
        }

    def _spend(self, inputs: ModelInputs, steps: int = 0) -> None:
        rows, length = inputs.ids.shape
        self._spent += self.budget.cost(rows, max(length, inputs.source.shape[1]))
        self._spent += steps * self.budget.cost(rows, 1)

    def returned(self, inputs: ModelInputs) -> Any:
        if self.has_source:
            return self.call("forward", inputs, inputs.source, inputs.ids)
        returned = self.call(self.function, inputs, inputs.ids, source_keep=inputs.keep)
        return at_each_slot(returned, *inputs.ids.shape) if self.subject.IS_POOLED else returned

    def raw(self, inputs: ModelInputs) -> Floats:
        """Outputs [B,T,D] as the model gave them."""
        return read_outputs(self.returned(inputs), self.function, *inputs.ids.shape)

    def narrow(self, returned: Any, function: str, inputs: ModelInputs) -> Floats:
        """What a function returned, `folded` to [B,T,K], with banned logits at 0."""
        profile, (rows, length) = self.profile, inputs.ids.shape
        outputs = in_place(returned, function, rows, length, profile.width)
        return folded(outputs, profile.banned, profile.ban)

    def run(self, inputs: ModelInputs) -> Floats:
        """Outputs [B,T,K] that are fit to compare. They are shared, and so are read-only."""
        _ = self.profile  # the first look must come first
        if self.afresh:
            return self.cleaned(self.narrow(self.returned(inputs), self.function, inputs), inputs)
        outputs = self.answers.recall(self._question(inputs)) if self.may_recall else None
        if outputs is None:
            return self.share(inputs, self.narrow(self.returned(inputs), self.function, inputs))
        self._spend(inputs)  # what a claim tries must not depend on which claims came before it
        return outputs

    def share(self, inputs: ModelInputs, narrow: Floats) -> Floats:
        """Keep these outputs for the other claims."""
        outputs = self.cleaned(narrow, inputs)
        outputs.flags.writeable = False
        self.answers.remember(self._question(inputs), inputs, outputs)
        return outputs

    def _question(self, inputs: ModelInputs) -> Hashable:
        return as_question(self.function, inputs, self._arguments(self.function, inputs, {}))

    def cleaned(self, outputs: Floats, inputs: ModelInputs) -> Floats:
        """Narrow outputs, with padding's at 0. It stops at any other that is not finite."""
        require(
            padding.finite(outputs, np.zeros(outputs.shape[2], bool), inputs.keep), self, inputs
        )
        outputs[~inputs.keep] = 0
        return outputs

    def run_both(self, one: ModelInputs, other: ModelInputs) -> tuple[Floats, Floats]:
        """Two inputs of one shape, under the same rounding as far as that can be arranged."""
        if self.precision.shared_scales:
            first, second = np.split(self.run(one.above(other)), 2)
            return first, second
        if self.afresh or self._changed is None or self._changed[0] is not one:
            self._changed = one, self.run(one)
        return self._changed[1], self.run(other)

    def gap(self, one: Floats, other: Floats) -> Floats:
        return Gap(self.profile.scale)(one, other)

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        inputs, (row, slot) = self.locate(case, relation, at)
        output = "the answer" if self.subject.IS_POOLED else f"output {slot}"
        return output + (f" of row {row}" if len(inputs.ids) > 1 else "")

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        if case is None:
            return ()
        inputs, (row, slot) = self.locate(case, relation, at)
        if isinstance(relation, Unmoved | Moved):
            return [show(inputs, relation.after, about=row)]
        return [
            show(inputs, marked=(slot,) if at and not self.subject.IS_POOLED else (), about=row)
        ]

    def locate(self, case: Any, relation: Relation, at: Index) -> tuple[ModelInputs, Index]:
        """The inputs of a case, which may be those themselves, and a row and a slot in them."""
        if isinstance(relation, Unmoved | Moved):
            return relation.before, at or (0, 0)
        inputs = case if isinstance(case, ModelInputs) else self.inputs(case)
        if not isinstance(relation, Same) or relation.at is ...:
            return inputs, at or (0, 0)
        cells = np.moveaxis(np.indices(inputs.ids.shape), 0, -1)  # [B,T,2]
        return inputs, tuple(cells[relation.at][at].tolist())

    @cached_property
    def profile(self) -> OutputProfile:
        return self.trial.cached(_first_look, self.function)

    @property
    def precision(self) -> Precision:
        return self.profile.precision

    def small_case(self, length: int, rows: int = 1, draw: int = 0) -> ModelCase:
        """An unpadded case, cut down to what the model accepts."""
        length = min(length, self.subject.max_length)
        return ModelCase(length, rows, source=min(length, 5) * self.has_source, draw=draw)


def _budget(trial: Trial[Model]) -> Budget:
    return Budget(trial, lambda: ModelCalls(trial).profile.width)


def _few_shapes(trial: Trial[Model]) -> bool:
    return compiles_each_shape(trial.subject)


def _first_look(trial: Trial[Model], function: str) -> OutputProfile:
    model = ModelCalls(trial, function, afresh=True)
    inputs = model.inputs(model.small_case(8, rows=8 if trial.subject.IS_POOLED else 1))
    # A library's very first call may round otherwise: torch's first tanh can be 5e-5 off.
    model.returned(inputs)
    returned = frameworks.unwrap(model.returned(inputs))
    outputs = read_outputs(returned, function, *inputs.ids.shape)  # [B,T,D]
    vectors = np.concatenate(outputs)
    usable = np.where(np.isfinite(vectors), vectors, 0)
    pinned = (vectors == vectors[0]).all(axis=0)
    banned = pinned & (outputs[0, 0] < -_BAN * abs(usable[:, ~pinned]).max(initial=0))
    banned &= (~pinned).sum() > 1  # a model with one logit left chooses nothing
    usable[:, banned] = 0
    declared = trial.subject.precision or precision_of(frameworks.dtype_name(returned), usable)
    if not trial.subject.precision and not PRECISIONS[declared].coarse:
        declared = coarsest(declared, _products(model, inputs).precision)
    scale = float(np.median(rms(usable))) or 1.0
    ban = outputs[0, 0, banned] / 2
    return OutputProfile(
        PRECISIONS[declared], outputs.shape[2], banned, ban, scale, (inputs, outputs)
    )


def _products(model: ModelCalls, inputs: ModelInputs) -> Products:
    with suppress(Stop):  # being watched may be all that it can't stand
        return products_during(lambda: model.returned(inputs))
    return Products()
