"""Looking into a torch training step from outside: its losses, gradients and optimisers."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch


@contextmanager
def around_backward(around: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """`around(loss, backward)` takes the place of each backward pass, and may run it.

    The loss is None for a pass that only carries another's gradient on. One within another, as in
    checkpointing, is left alone.
    """
    autograd, is_within = sys.modules["torch"].autograd, False

    def replacement(real: Callable[..., Any], at: int, *given: Any, **named: Any) -> Any:
        nonlocal is_within
        run = partial(real, *given, **named)
        if is_within:
            return run()
        # Under a function mode, torch calls itself a second time with the same arguments.
        is_within = True
        try:
            return around(_loss_of(given, named, at), run)
        finally:
            is_within = False

    with (
        patch.object(autograd, "backward", partial(replacement, autograd.backward, 1)),
        patch.object(autograd, "grad", partial(replacement, autograd.grad, 2)),
    ):
        yield


def _loss_of(given: tuple[Any, ...], named: Mapping[str, Any], at: int) -> float | None:
    """`at` is the place of the argument that weighs the outputs."""
    outputs = given[0] if given else named.get("tensors", named.get("outputs"))
    weights = given[at] if len(given) > at else named.get("grad_tensors", named.get("grad_outputs"))
    listed = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if any(each.numel() != 1 for each in listed) or named.get("create_graph"):
        return None
    weights = weights if isinstance(weights, list | tuple) else [weights] * len(listed)
    factors = (1 if each is None else float(each) for each in weights)
    return sum(factor * each.item() for factor, each in zip(factors, listed, strict=True))


@contextmanager
def on_each_gradient(weights: Mapping[str, Any], see: Callable[[str, Any], Any]) -> Iterator[None]:
    """Before it is added to the weight's `grad`. Those nearest the loss come first."""

    def hook(name: str, gradient: Any) -> None:
        if gradient is not None:
            see(name, gradient.to_dense())

    with ExitStack() as hooks:
        for name, weight in weights.items():
            hooks.enter_context(weight.register_hook(partial(hook, name)))
        yield


@contextmanager
def before_each_step(see: Callable[[Any], Any]) -> Iterator[None]:
    """Of any optimiser."""
    register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
    with register(lambda optimiser, *_: see(optimiser) and None):
        yield


@contextmanager
def after_each_step(see: Callable[[Any], Any]) -> Iterator[None]:
    register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
    with register(lambda optimiser, *_: see(optimiser)):
        yield


def held_by(optimiser: Any) -> list[Any]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]
