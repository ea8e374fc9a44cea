"""Faults in the soft caps on attention scores and on logits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.models import AnyModel
from redkey_properties.engine.diagnose import FitRange
from redkey_properties.ports.causes.altering import (
    configured,
    in_places,
    key_of,
    overriding,
)
from redkey_properties.ports.causes.table import At, ModelCause, Part, cause
from redkey_spec.configs.presets import GEMMA2

_CAPS = FitRange([3, 80], [*np.geomspace(0.25, 256, 11), 30, 50])
_ON_SCORES: dict[str, Any] = {"applies": lambda c: c.score_cap, "option": key_of("score_cap")}
_ON_LOGITS: dict[str, Any] = {
    "applies": lambda config: config.logit_cap,
    "option": key_of("logit_cap"),
    "whole_model": True,
}


def _words(capped: str) -> Callable[[float], str]:
    none = "missing, or far too high"
    return lambda cap: f"the cap on {capped} is {'{value:g}' if cap else none}{{where}}"


def _capped(model: AnyModel, at: At, logits: bool, cap: float) -> AnyModel:
    return in_places(model, lambda name: (name == "lm") == logits and at(name), cap=lambda _: cap)


@cause(
    "attention.cap_ignored",
    "the cap on attention scores is ignored{where}",
    Part.ATTENTION,
    **_ON_SCORES,
)
def no_score_cap(model: AnyModel, at: At, _: None) -> AnyModel:
    return _capped(model, at, False, 0)


@cause(
    "attention.other_cap",
    _words("attention scores"),
    Part.ATTENTION,
    asks="{config.score_cap:g}",
    fit_range=_CAPS,
    **_ON_SCORES,
)
def score_cap(model: AnyModel, at: At, cap: float) -> AnyModel:
    return _capped(model, at, False, cap)


@cause(
    "attention.cap_before_scale",
    "attention scores are capped before they are scaled{where}, not after",
    Part.ATTENTION,
    **_ON_SCORES,
)
def cap_before_scale(model: AnyModel, at: At, _: None) -> AnyModel:
    def cap(plain: Any, name: str) -> Any:
        return plain(name) * (plain.__self__.score_scale(name) if name != "lm" and at(name) else 1)

    return overriding(model, cap=cap)


@cause("head.cap_ignored", "the cap on the logits is ignored", Part.HEAD, **_ON_LOGITS)
def no_logit_cap(model: AnyModel, at: At, _: None) -> AnyModel:
    return _capped(model, at, True, 0)


@cause(
    "head.other_cap",
    _words("the logits"),
    Part.HEAD,
    asks="{config.logit_cap:g}",
    fit_range=_CAPS,
    **_ON_LOGITS,
)
def logit_cap(model: AnyModel, at: At, cap: float) -> AnyModel:
    return _capped(model, at, True, cap)


def _for_null(part: Part, capped: str, field: str) -> ModelCause:
    def alter(model: AnyModel, at: At, cap: float) -> AnyModel:
        return model if getattr(model.config, field) else configured(model, **{field: cap})

    return cause(
        f"{part}.cap_for_null",
        f"the cap on {capped} is {{value:g}} where the checkpoint has none",
        part,
        values=lambda _: [getattr(GEMMA2, field)],
        applies=lambda config: config.family == "gemma2" and not getattr(config, field),
        whole_model=True,
        option=key_of(field),
    )(alter)


# A loader may take null for a key that is left out.
FOR_NULL = {
    "score_cap": _for_null(Part.ATTENTION, "attention scores", "score_cap"),
    "logit_cap": _for_null(Part.HEAD, "the logits", "logit_cap"),
}
