"""What quantising can do to a count of parameters: hide matrices, and add their scales."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redkey_impl.weights import Shapes, shapes
from redkey_properties.parameters.harness.explain import alternatives_to, matrices, wrong_settings
from redkey_spec.configs.config import Config
from redkey_spec.configs.counts import count
from redkey_spec.errors import UsageError

_MOST_SCALES = 1 / 8  # of the weights: a scale and a zero point for each block of 16


def beyond_quantising(config: Config, tensors: Shapes) -> str:
    """What is wrong with these tensors, however they were quantised; empty if nothing shows."""
    sizes = [math.prod(shape) for shape in tensors.values()]
    body = shapes(replace(config, task="embed", labels=(), pooler=False))
    norms = sum(
        name.endswith(("norm.gain", "norm.bias")) and shape == (config.width,)
        for name, shape in body.items()
    )
    if (vectors := sizes.count(config.width)) < norms:
        return f"the norms need {norms} vectors of {config.width:,}, and there are {vectors}"

    alternatives = [alternative.nearest for alternative in alternatives_to(config, tensors)]
    ours = matrices(config, tensors)
    if all(ours != matrices(config, shapes(alternative)) for alternative in alternatives):
        for alternative in alternatives:
            for words, fields in _wrong_sizes(alternative, tensors):
                with suppress(UsageError):  # no such model can exist
                    if ours == matrices(config, shapes(replace(alternative, **fields))):
                        return f"the matrices are those of a model with {words}"
    if sum(sizes) > (1 + _MOST_SCALES) * max(map(count, alternatives)):
        return "there are more parameters than scales could add"
    return ""


def _wrong_sizes(config: Config, tensors: Shapes) -> Iterator[tuple[str, dict[str, Any]]]:
    """Wrong settings, but for a tied head: one that is hidden looks the same."""
    settings = wrong_settings(config, tensors)
    yield from ((wrong.said(), wrong.body) for wrong in settings if "tied" not in wrong.body)
    for stack, depth in config.stacks.items():
        second = len(config.stacks) == 2 and stack == "decoder"
        for n in range(1, 2 * depth + 1):
            fields = {"decoder_layers": n} if second else {"layers": n}
            if len(config.stacks) == 2 and not second:
                fields["decoder_layers"] = config.stacks["decoder"]
            yield f"{n} {stack} layers, not {depth}", fields
