"""Faults in the soft caps on attention scores and on logits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.models import AnyModel
from redkey_properties.ports.causes.cause import (
    cause,
    configured,
    in_parts,
    key_of,
    overriding,
)
from redkey_properties.ports.faults import At, Cause, FitRange
from redkey_spec.configs.presets import GEMMA2

_CAPS = FitRange([3, 80], [*np.geomspace(0.25, 256, 11), 30, 50])
_ON_SCORES: dict[str, Any] = {"applies": lambda c: c.score_cap, "option": key_of("score_cap")}
_ON_LOGITS: dict[str, Any] = {
    "applies": lambda config: config.logit_cap,
    "option": key_of("logit_cap"),
    "whole_model": True,
}


def _words(capped: str, field: str) -> Callable[[float], str]:
    def words(cap: float) -> str:
        used = "{value:g}" if cap else "missing, or far too high"
        return (
            f"the cap on {capped} is {used}{{where}}; the checkpoint asks for {{config.{field}:g}}"
        )

    return words


def _capped(model: AnyModel, at: At, logits: bool, cap: float) -> AnyModel:
    return in_parts(model, lambda name: (name == "lm") == logits and at(name), cap=lambda _: cap)


@cause("the cap on attention scores is ignored{where}", **_ON_SCORES)
def no_score_cap(model: AnyModel, at: At, _: None) -> AnyModel:
    return _capped(model, at, False, 0)


@cause(_words("attention scores", "score_cap"), fit_range=_CAPS, **_ON_SCORES)
def score_cap(model: AnyModel, at: At, cap: float) -> AnyModel:
    return _capped(model, at, False, cap)


@cause("attention scores are capped before they are scaled{where}, not after", **_ON_SCORES)
def cap_before_scale(model: AnyModel, at: At, _: None) -> AnyModel:
    def cap(plain: Any, name: str) -> Any:
        return plain(name) * (plain.__self__.score_scale(name) if name != "lm" and at(name) else 1)

    return overriding(model, cap=cap)


@cause("the cap on the logits is ignored", **_ON_LOGITS)
def no_logit_cap(model: AnyModel, at: At, _: None) -> AnyModel:
    return _capped(model, at, True, 0)


@cause(_words("the logits", "logit_cap"), fit_range=_CAPS, **_ON_LOGITS)
def logit_cap(model: AnyModel, at: At, cap: float) -> AnyModel:
    return _capped(model, at, True, cap)


def _for_null(capped: str, field: str) -> Cause:
    def alter(model: AnyModel, at: At, cap: float) -> AnyModel:
        return model if getattr(model.config, field) else configured(model, **{field: cap})

    return cause(
        f"the cap on {capped} is {{value:g}} where the checkpoint has none",
        choices=lambda _: [getattr(GEMMA2, field)],
        applies=lambda config: config.family == "gemma2" and not getattr(config, field),
        whole_model=True,
        option=key_of(field),
    )(alter)


# A loader may take null for a key that is left out.
FOR_NULL = {
    "score_cap": _for_null("attention scores", "score_cap"),
    "logit_cap": _for_null("the logits", "logit_cap"),
}
