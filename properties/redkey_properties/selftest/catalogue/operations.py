"""Fused operations with written backward passes. A subclass changes one of their steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.reference import plain
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.subjects.operation import Operation
from redkey_spec.facts import UNSCORED

_FEW: Any = {"width": [3, 8, 64, 80, 200], "rows": [1, 3, 9]}  # for what shows on any shape
_REAL = {"width": [768, 4096], "rows": [1, 5]}
_PAIR = {"a": "rows width", "b": "rows width"}


@dataclass
class _Fused:
    """It computes in float32, and stores its results in its precision."""

    precision: str = "float32"

    def load(self, x: Array) -> Array:
        return x.astype(np.float32)

    def stored(self, x: Array) -> Array:
        if self.precision == "bfloat16":
            return round_to_bfloat16(x)
        return np.asarray(x, self.precision)

    def upstream(self, gradient: Array) -> Array:
        return gradient.astype(np.float32)


class _Norm(_Fused):
    """An RMS norm."""

    epsilon = 1e-6

    def subject(self, **facts: Any) -> Operation:
        own: Any = {"backward": self.backward, "sizes": _FEW, "precision": self.precision}
        shapes = {"x": "rows width", "gain": "width"}
        return Operation(self.forward, against=plain.rms_norm, shapes=shapes, **own | facts)

    def forward(self, x: Array, gain: Array) -> Array:
        x = self.load(x)
        return self.stored(x * self.scale(x) * gain)

    def backward(self, x: Array, gain: Array, gradient: Array) -> Any:
        x, gradient = self.load(x), self.upstream(gradient)
        unit, of_unit = x * self.scale(x), gradient * gain
        of_x = (of_unit - self.along(unit, of_unit)) * self.scale(x)
        return self.stored(of_x), self.stored(self.over_rows(gradient * unit))

    def scale(self, x: Array) -> Array:
        return (self.mean(self.squared(x)) + self.epsilon) ** -0.5

    def squared(self, x: Array) -> Array:
        return x * x

    def mean(self, x: Array) -> Array:
        return x.mean(axis=-1, keepdims=True)

    def along(self, unit: Array, of_unit: Array) -> Array:
        return unit * self.mean(unit * of_unit)

    def over_rows(self, x: Array) -> Array:
        return x.sum(axis=0)


class _Loss(_Fused):
    """A mean cross-entropy."""

    def subject(self, **facts: Any) -> Operation:
        own: Any = {"backward": self.backward, "sizes": _FEW, "precision": self.precision}
        shapes = {"logits": "rows width", "labels": "rows < width"}
        return Operation(self.forward, against=plain.cross_entropy, shapes=shapes, **own | facts)

    def forward(self, logits: Array, labels: Ids) -> Array:
        right = self.log_chances(logits)[np.arange(len(labels)), self.index(labels)]
        return self.stored(-(right * (labels != UNSCORED)).sum() / self.count(labels))

    def backward(self, logits: Array, labels: Ids, gradient: Array) -> Array:
        errors = np.exp(self.log_chances(logits))
        errors[np.arange(len(labels)), self.index(labels)] -= 1
        scale = self.upstream(gradient) / self.count(labels)
        return self.stored(self.of_scored(errors, labels) * scale)

    def log_chances(self, logits: Array) -> Array:
        logits = self.load(logits)
        logits = logits - self.maximum(logits)
        return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))

    def maximum(self, logits: Array) -> Array:
        return logits.max(axis=-1, keepdims=True)

    def index(self, labels: Ids) -> Array:
        return labels.clip(0)

    def count(self, labels: Ids) -> int:
        return int((labels != UNSCORED).sum())

    def of_scored(self, errors: Array, labels: Ids) -> Array:
        return errors * (labels != UNSCORED)[:, None]


def _changed(
    kind: type, precision: str = "float32", facts: Any = None, **steps: Any
) -> Callable[[], Operation]:
    """A builder of that operation with other steps, each a function that takes it first."""
    return lambda: type("Changed", (kind,), steps)(precision).subject(**facts or {})


_norm, _loss = partial(_changed, _Norm), partial(_changed, _Loss)
_ANY_WIDTH: Any = {"sizes": {"rows": [1, 2]}}
_FORWARD = {"backward": None}


def _flat(x: Array) -> Array:
    """What a kernel reads that takes its input to be contiguous."""
    whole = np.lib.stride_tricks.as_strided(x, strides=np.empty(x.shape, x.dtype).strides)
    return whole.astype(np.float32) if all(x.strides) else x


def _scaling_in_place(norm: _Norm, x: Array, gain: Array) -> Array:
    x *= norm.scale(x)
    return x * gain


def _reusing_the_logits(loss: _Loss, logits: Array, labels: Ids, gradient: Array) -> Array:
    logits[:] = _Loss.backward(loss, logits, labels, gradient)
    return logits


def _into_a_kept_sum(norm: Any, x: Array) -> Array:
    sums = vars(norm).setdefault("sums", {})
    sums[x.shape[1]] = sums.get(x.shape[1], 0) + x.sum(axis=0)
    return sums[x.shape[1]]


def _into_a_kept_buffer(norm: Any, x: Array) -> Array:
    buffer: Array = vars(norm).setdefault("buffers", {}).setdefault(x.shape, np.empty_like(x))
    buffer[:] = x
    return buffer


def _smoothed(loss: _Loss, logits: Array) -> Array:
    log_chances = _Loss.log_chances(loss, logits)
    return 0.98 * log_chances + 0.02 * log_chances.mean(axis=-1, keepdims=True)


def _maximum(share_of_a: Any, share_of_b: Any, **facts: Any) -> Operation:
    """The shares are those of the gradient, where the two are equal."""

    def backward(a: Array, b: Array, gradient: Array) -> Any:
        tied = a == b
        return gradient * ((a > b) + share_of_a * tied), gradient * ((b > a) + share_of_b * tied)

    facts |= {"shapes": _PAIR, "backward": backward, "sizes": _FEW}
    return Operation(np.maximum, against=anp.maximum, **facts)


def _row_maximum(chosen: Callable[[Array], Array], **facts: Any) -> Operation:
    """`chosen(x)` marks the values that get their row's gradient."""
    facts |= {"shapes": {"x": "rows width"}, "sizes": _FEW}
    return Operation(
        lambda x: x.max(axis=-1),
        against=lambda x: anp.max(x, axis=-1),
        backward=lambda x, gradient: chosen(x) * gradient[:, None],
        **facts,
    )


def _policy_loss(is_unclipped: Callable[[Array, Array], Array], **facts: Any) -> Operation:
    """PPO's, whose two terms are equal wherever the ratio is not clipped."""

    def terms(new: Array, old: Array, advantage: Array) -> Any:
        ratio = anp.exp(anp.minimum(new - old, 5))
        return ratio * advantage[:, None], anp.clip(ratio, 0.8, 1.2) * advantage[:, None]

    def loss(*given: Array) -> Array:
        return -anp.minimum(*terms(*given))

    def backward(new: Array, old: Array, advantage: Array, gradient: Array) -> Array:
        free, clipped = terms(*(x.astype(np.float32) for x in (new, old, advantage)))
        return -gradient * free * is_unclipped(free, clipped) * (new - old < 5)

    shapes = {"new": "rows width", "old": "rows width", "advantage": "rows"}
    facts |= {"gradients": ["new"], "backward": backward, "sizes": _FEW}
    return Operation(loss, against=loss, shapes=shapes, **facts)


def _layer_norm(variance: Callable[[Array], Array]) -> Operation:
    def forward(x: Array, gain: Array, bias: Array) -> Array:
        return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(variance(x) + 1e-5) * gain + bias

    shapes = {"x": "rows width", "gain": "width", "bias": "width"}
    return Operation(forward, against=plain.layer_norm, shapes=shapes, sizes=_FEW)


faults(
    "operation.output",
    norm_that_squeezes_one_row=(
        "A single row loses its axis.",
        _norm(facts=_FORWARD, stored=lambda _, x: x.squeeze()),
    ),
)
faults(
    "operation.untouched",
    norm_that_scales_its_input=(
        "It normalises its caller's array.",
        _norm(facts=_FORWARD, forward=_scaling_in_place),
    ),
    loss_that_overwrites_its_logits=(
        "The backward pass keeps the gradient in the logits, and does not say so.",
        _loss(backward=_reusing_the_logits),
    ),
)
faults(
    "operation.repeatable",
    norm_with_a_sum_that_is_never_cleared=(
        "The gain's gradient is added to that of the last call.",
        _norm(over_rows=_into_a_kept_sum),
    ),
    norm_that_returns_its_own_buffer=(
        "The next call overwrites the output of the last.",
        _norm(facts=_FORWARD, stored=_into_a_kept_buffer),
    ),
)
faults(
    "operation.values",
    norm_that_loses_its_tail=(
        "The sum of squares ends at the last whole block of 32.",
        _norm(
            facts=_ANY_WIDTH | _FORWARD,
            squared=lambda _, x: x * x * (np.arange(n := x.shape[1]) < (n - n % 32 or n)),
        ),
    ),
    norm_over_its_padded_width=(
        "It divides by the next power of two, and not by the width.",
        _norm(
            "bfloat16",
            _ANY_WIDTH | _FORWARD,
            mean=lambda _, x: x.sum(-1, keepdims=True) / 2 ** (x.shape[1] - 1).bit_length(),
        ),
    ),
    gate_of_one_block=(
        "In bfloat16, features past 1,024 are never written.",
        lambda: Operation(
            lambda a, b: round_to_bfloat16(plain.silu(a) * b) * (np.arange(a.shape[1]) < 1024),
            against=lambda a, b: plain.silu(a) * b,
            shapes=_PAIR,
            precision="bfloat16",
            **_ANY_WIDTH,
        ),
    ),
    loss_with_labels_in_16_bits=(
        "A label past 32,767 wraps round.",
        _loss(
            facts={"sizes": {"width": [64, 32000, 50257], "rows": [1, 2]}} | _FORWARD,
            index=lambda _, labels: labels.clip(0).astype(np.int16),
        ),
    ),
    loss_summed_over_rows=("It is a sum, and not a mean.", _loss(count=lambda *_: 1)),
    norm_with_the_first_rows_scale=(
        "In float16 at real widths, every row gets the scale of the first.",
        _norm("float16", {"sizes": _REAL}, scale=lambda norm, x: _Norm.scale(norm, x[:1])),
    ),
    tanh_gelu_for_the_exact_one=(
        "It is the approximation, which is 1e-3 off.",
        lambda: Operation(plain.gelu_tanh, against=plain.gelu, shapes={"x": "rows width"}),
    ),
)
faults(
    "operation.gradients",
    norm_backward_without_its_second_term=(
        "In bfloat16 at real widths, the scale is taken for a constant.",
        _norm("bfloat16", {"sizes": _REAL}, along=lambda *_: 0),
    ),
    norm_without_a_gradient_for_its_gain=(
        "The gain's gradient is 0.",
        _norm(over_rows=lambda _, x: np.zeros(x.shape[1])),
    ),
    norm_with_a_doubled_gradient=(
        "Every gradient is twice as large.",
        _norm(upstream=lambda _, gradient: 2 * gradient),
    ),
    norm_with_the_first_rows_upstream=(
        "Every row gets the upstream gradient of the first.",
        _norm(upstream=lambda _, gradient: gradient[:1]),
    ),
    norm_backward_of_whole_groups_of_rows=(
        "The gain's gradient lacks the rows past the last whole group of 16.",
        _norm(
            facts={"sizes": {"width": [8]}},
            over_rows=lambda _, x: x[: len(x) - len(x) % 16 or None].sum(axis=0),
        ),
    ),
    loss_that_ignores_its_upstream=(
        "It takes itself for the last step, so a scaled loss has an unscaled gradient.",
        _loss("float16", upstream=lambda *_: 1),
    ),
    policy_loss_without_a_gradient_inside_the_clip=(
        "Where its two terms are equal, neither gets the gradient.",
        partial(_policy_loss, np.less, precision="bfloat16"),
    ),
)
faults(
    "operation.strides",
    norm_that_ignores_strides=("It reads x as if contiguous.", _norm(load=lambda _, x: _flat(x))),
    norm_that_ignores_upstream_strides=(
        "It reads the upstream gradient as if contiguous.",
        _norm(upstream=lambda _, gradient: _flat(gradient)),
    ),
)
faults(
    "operation.extremes",
    norm_with_squares_in_float16=(
        "A value past 256 overflows.",
        _norm("float16", _FORWARD, squared=lambda _, x: (x * x).astype(np.float16).astype(x.dtype)),
    ),
    norm_with_a_smaller_epsilon=(
        "In bfloat16, its epsilon is 1e-8 for 1e-6.",
        _norm("bfloat16", _FORWARD, epsilon=1e-8),
    ),
    loss_without_its_maximum=(
        "The exponential of a large logit overflows.",
        _loss(facts=_FORWARD, maximum=lambda *_: 0),
    ),
    loss_with_a_maximum_from_zero=(
        "A row that lies far below 0 underflows.",
        _loss(facts=_FORWARD, maximum=lambda _, x: x.max(axis=-1, keepdims=True, initial=0)),
    ),
    loss_that_smooths_its_labels=(
        "In bfloat16, smoothing of 0.02 shows only where the model is sure and right.",
        _loss("bfloat16", _FORWARD, log_chances=_smoothed),
    ),
    layer_norm_in_one_pass=(
        "The variance is a difference of two means, which cancels on a row far from 0.",
        partial(_layer_norm, lambda x: abs((x * x).mean(-1) - x.mean(-1) ** 2)[:, None]),
    ),
)
faults(
    "operation.ties",
    maximum_that_doubles_at_ties=("Equal values each get all.", partial(_maximum, 1, 1)),
    maximum_without_a_gradient_at_ties=(
        "In bfloat16, neither of two equal values gets any.",
        partial(_maximum, 0, 0, precision="bfloat16"),
    ),
    row_maximum_that_pays_every_tie=(
        "Each of a row's largest values gets the whole gradient.",
        partial(_row_maximum, lambda x: x == x.max(axis=-1, keepdims=True)),
    ),
)
faults(
    "operation.ignored",
    loss_that_counts_ignored_labels=(
        "It divides by all rows.",
        _loss(count=lambda _, labels: len(labels)),
    ),
    loss_with_gradients_for_ignored_rows=(
        "Only the forward pass leaves them out.",
        _loss("bfloat16", of_scored=lambda _, errors, labels: errors),
    ),
)


@fault("operation.ties")
def quantiser_that_divides_by_zero() -> Operation:
    """A row of zeros has the scale 0."""

    def scaled(x: Array, least: float = 0) -> Array:
        return x / np.maximum(abs(x).max(axis=-1, keepdims=True), least)

    shapes = {"x": "rows width"}
    return Operation(scaled, against=partial(scaled, least=1e-30), shapes=shapes, sizes=_FEW)


@honest
def fused_norm_in_bfloat16() -> Operation:
    """At real widths."""
    return _Norm("bfloat16").subject(sizes=_REAL)


@honest
def fused_loss_in_float16() -> Operation:
    """On GPT-2's vocabulary, most of whose gradients are too small for the format."""
    return _Loss("float16").subject(sizes={"width": [64, 50257], "rows": [1, 2]})


@honest
def norm_that_rounds_every_step() -> Operation:
    """Its squares, its scale and its products are each stored in bfloat16."""

    def rounded(step: Any) -> Any:
        return lambda *given: round_to_bfloat16(step(*given))

    steps = {name: rounded(getattr(_Norm, name)) for name in ("squared", "mean", "scale", "along")}
    return _norm("bfloat16", **steps)()


@honest
def norm_that_adds_in_order() -> Operation:
    """One running sum in float32, over as many as 128,256 features."""
    facts = {"sizes": {"width": [1, 2, 64, 1025, 128256], "rows": [1]}}
    return _norm(facts=facts, mean=lambda _, x: x.cumsum(axis=-1)[:, -1:] / x.shape[1])()


@honest
def loss_that_is_declared_to_work_in_place() -> Operation:
    """It keeps the gradient in the logits."""
    return _loss(facts={"in_place": True}, backward=_reusing_the_logits)()


@honest
def maximum_that_favours_its_first_argument() -> Operation:
    """The plain one shares the gradient of a tie equally."""
    return _maximum(1, 0, precision="float16")


@honest
def row_maximum_that_pays_the_last_tie() -> Operation:
    """In bfloat16, where ordinary rows have ties too."""

    def last(x: Array) -> Array:
        return np.arange(x.shape[1])[::-1] == x[:, ::-1].argmax(axis=-1, keepdims=True)

    return _row_maximum(last, precision="bfloat16")


@honest
def policy_loss_in_float16() -> Operation:
    """Rounding puts some ratios on the other side of the clip."""
    return _policy_loss(np.less_equal, precision="float16")


@honest
def divergence_of_probabilities() -> Operation:
    """Its arguments must be positive, and where they are equal it is 0 only up to rounding."""
    return Operation(
        lambda a, b: (a * anp.log(a)).sum() - (a * anp.log(b)).sum(),
        against=lambda a, b: (a * anp.log(a / b)).sum(),
        shapes=_PAIR,
        sizes=_FEW,
        gradients=True,
    )


@honest
def router_with_two_outputs() -> Operation:
    """The best expert's weight and index. Of equal experts it takes the last, not the first."""

    def routed(scores: Array) -> Any:
        best = scores.shape[1] - 1 - scores[:, ::-1].argmax(axis=-1)
        return plain.softmax(scores)[np.arange(len(scores)), best], best

    def plainly(scores: Array) -> Any:
        return anp.max(plain.softmax(scores), axis=-1), anp.argmax(scores, axis=-1)

    shapes = {"scores": "rows width"}
    return Operation(routed, against=plainly, shapes=shapes, sizes=_FEW, gradients=True)


@honest
def norm_that_refuses_odd_widths_and_strides() -> Operation:
    """It says so, and is right on the rest."""

    def forward(x: Array, gain: Array) -> Array:
        if x.shape[1] % 8 or not x.flags.c_contiguous:
            raise ValueError("Only contiguous rows of a multiple of 8 are supported.")
        return _Norm().forward(x, gain)

    return replace(_Norm().subject(**_FORWARD), function=forward)
