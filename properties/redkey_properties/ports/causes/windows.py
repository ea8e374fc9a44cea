"""Faults in a decoder's sliding window: its size, and the layers that have it."""

from redkey_impl.models import AnyModel
from redkey_properties.engine.diagnose import FitRange
from redkey_properties.ports.causes.altering import configured, in_places, key_of
from redkey_properties.ports.causes.rotary import is_rotary
from redkey_properties.ports.causes.table import At, Part, cause
from redkey_spec.configs.config import Config


def _has_window(config: Config) -> bool:
    """One that an input can reach past."""
    return 0 < config.window < config.max_length


@cause(
    "window.ignored",
    "the sliding window is ignored: every layer reads the whole past",
    Part.ATTENTION,
    applies=_has_window,
    whole_model=True,
    option=key_of("window"),
)
def no_window(model: AnyModel, at: At, _: None) -> AnyModel:
    return configured(model, window=0)


@cause(
    "window.switch_ignored",
    "the sliding window is used, though it is switched off",
    Part.ATTENTION,
    applies=lambda config: _has_window(config) and not any(config.windows),
    whole_model=True,
    option=lambda _: "use_sliding_window",
)
def switch_ignored(model: AnyModel, at: At, _: None) -> AnyModel:
    return model if any(model.config.windows) else configured(model, window_pattern=(True,))


_EDGES = {1: "too wide", -1: "too narrow"}


@cause(
    "window.off_by_one",
    lambda shift: (
        f"the sliding window is one token {_EDGES[shift]}{{where}}: "
        "a query should read {config.window} tokens, its own included"
    ),
    Part.ATTENTION,
    values=lambda _: _EDGES,
    applies=_has_window,
    option=key_of("window"),
)
def edge(model: AnyModel, at: At, shift: int) -> AnyModel:
    return in_places(model, at, layer_window=lambda plain: plain() and plain() + shift)


@cause(
    "window.size",
    "the sliding window is {value:g} tokens",
    Part.ATTENTION,
    asks="{config.window}",
    fit_range=FitRange([4, 16], [*range(1, 40), 64, 128]),
    applies=_has_window,
    whole_model=True,
    option=key_of("window"),
)
def size(model: AnyModel, at: At, tokens: float) -> AnyModel:
    return configured(model, window=round(tokens)) if _has_window(model.config) else model


@cause(
    "window.unasked",
    "every layer has a sliding window of {value} tokens, which the checkpoint does not ask for",
    Part.ATTENTION,
    values=lambda _: (16, 32, 64, 128, 256),
    applies=lambda config: is_rotary(config) and not _has_window(config),
    whole_model=True,
)
def unasked_window(model: AnyModel, at: At, tokens: int) -> AnyModel:
    return configured(model, window=tokens, window_pattern=(True,))


_PATTERNS: dict[tuple[bool, ...], str] = {
    (True,): "every layer",
    (True, False): "layers 0, 2, 4 and so on",
    (False, True): "layers 1, 3, 5 and so on",
}


@cause(
    "window.pattern",
    lambda layers: f"the window's pattern is wrong: the sliding window is in {_PATTERNS[layers]}",
    Part.ATTENTION,
    values=lambda config: [each for each in _PATTERNS if each != config.window_pattern],
    applies=_has_window,
    whole_model=True,
    option=lambda config: "" if config.family in ("mistral", "mixtral") else "layer_types",
)
def pattern(model: AnyModel, at: At, layers: tuple[bool, ...]) -> AnyModel:
    return configured(model, window_pattern=layers) if any(model.config.windows) else model
