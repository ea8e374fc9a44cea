"""Why a count of parameters is not the configured one.

Names, transposes and fused projections vary between implementations, so only sizes are compared.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from redkey_impl.checkpoints.names import aliases, places
from redkey_impl.weights import Shapes, shapes
from redkey_properties.engine.diagnose import Cause
from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import MOST_LABELS
from redkey_spec.configs.counts import attention, count, count_parts, layer, norm
from redkey_spec.errors import UsageError

# A vocabulary is rounded up to a multiple of one of these; Megatron's is 128 for each shard.
PADDING_STEPS = (8, 16, 32, 64, *range(128, 1025, 128))
SHOWN = 4  # tensors in a note


class Miscount(NamedTuple):
    nearest: Config
    words: str = ""
    parts: dict[str, int] | None = None
    variant: str = ""  # empty unless the difference is legitimate
    cause: Cause | None = None  # if it is a known mistake


class Change(NamedTuple):
    fields: dict[str, Any]
    variant: str = ""
    words: str = ""


def explain(config: Config, tensors: Shapes, gives_logits: bool) -> Miscount:
    """A legitimate model with this count; or else one of those, and one mistake."""
    total = sum(map(math.prod, tensors.values()))
    alternatives = [
        a for a in alternatives_to(config, tensors) if a.nearest.has_lm_head or not gives_logits
    ]
    for alternative in alternatives:
        if alternative.variant and sum((alternative.parts or {}).values()) == total:
            return alternative
    for alternative in alternatives:
        for cause in _mistakes(alternative.nearest, tensors):
            if sum(cause.body.values()) == total:
                words = ", and ".join(filter(None, (cause.said(), alternative.words)))
                named = replace(cause, words=words)
                return Miscount(alternative.nearest, parts=cause.body, cause=named)
    nearest = min(alternatives, key=lambda alternative: abs(count(alternative.nearest) - total))
    return Miscount(nearest.nearest)


def alternatives_to(config: Config, tensors: Shapes) -> Iterator[Miscount]:
    """The configuration, then its legitimate departures for which the model has the tensors."""
    dimensions = {n for shape in tensors.values() if config.width in shape for n in shape}
    steps = [step for step in PADDING_STEPS if step <= max(config.vocab_size, 128)]
    rounded = {math.ceil(config.vocab_size / step) * step for step in steps} - {config.vocab_size}
    paddings = [
        Change({"vocab_size": n}, "padded_vocabulary", f"a vocabulary padded to {n:,}")
        for n in sorted(dimensions & rounded)
    ]
    tying = [Change({"tied": False}, "untied_head", "an untied head")] if config.tied else []
    sizes, same = _sizes(tensors), [Change({})]
    for changes in product(same + paddings, same + tying, same + _heads(config, tensors)):
        fields = {key: value for change in changes for key, value in change.fields.items()}
        other = replace(config, **fields)
        if (other.tied, other.has_lm_head) == (False, False) and config.tied:
            continue
        if _sizes(shapes(other)) - _sizes(shapes(config)) <= sizes:
            parts, before = count_parts(other), count_parts(config)
            said = [f"no {part}" for part in before if part not in parts]
            said += [f"a {part}" for part in parts if part not in before and other.tied]
            if changes[-1].fields and not said:
                said = ["other heads"]
            words = ", ".join(said + [change.words for change in changes if change.words])
            variant = next((change.variant for change in changes if change.variant), "")
            shown = _shows(config, other, tensors)
            yield Miscount(other, words, parts, variant if shown else "")
            if not other.tied:
                yield from _untied_copies(config, other, words, tensors)


def _shows(config: Config, other: Config, tensors: Shapes, copies: Shapes | None = None) -> bool:
    """Whether the model has the very matrices that the departure adds, and lacks those it drops.

    The right total is not enough: a layer too many may weigh as much as a second table.
    """
    if not other.pooler and any("pooler" in name for name in tensors):
        return False
    before, after, ours = (
        matrices(config, listed)
        for listed in (shapes(config), shapes(other) | (copies or {}), tensors)
    )
    return all(ours[size] == after[size] for size in before | after if before[size] != after[size])


def matrices(config: Config, tensors: Shapes) -> Counter[int]:
    """How many there are of each size. What may be fused projections counts as that many."""
    projection, found = config.width * config.attention_width, Counter[int]()
    for shape in tensors.values():
        if sum(n > 1 for n in shape) > 1:
            size = math.prod(shape)
            fused = size // projection if size in (2 * projection, 3 * projection) else 1
            found[size // fused] += fused
    return found


def _heads(config: Config, tensors: Shapes) -> list[Change]:
    """A task's head is a matrix [labels, width] with a bias, or else with a telling name."""
    counts = {
        math.prod(shape) // config.width
        for name, shape in tensors.items()
        if len(shape) == 2 and config.width in shape and shape[0] != shape[1]
        if (math.prod(shape) // config.width,) in tensors.values()
        or re.search("score|class|cls|head", name, re.IGNORECASE)
    }
    taken = {config.inner_width, 3 * config.width, config.attention_width, config.key_width}
    counts = {n for n in counts - taken if 0 < n < min(config.vocab_size, MOST_LABELS)}
    encoder_only = "decoder" not in config.stacks
    unlabelled = ("embed", "lm", "pretraining", "nsp") if encoder_only else ("embed", "lm")
    tasks = [(task, 0) for task in unlabelled]
    tasks += [(task, n) for n in sorted(counts) for task in ("classify", "tag")]
    return [
        Change({"task": task, "labels": ("",) * n, "pooler": pooler}, "other_heads")
        for task, n in tasks
        for pooler in dict.fromkeys((config.pooler, encoder_only and not config.pooler))
    ]


def _untied_copies(
    config: Config, other: Config, words: str, tensors: Shapes
) -> Iterator[Miscount]:
    """Untying in transformers 5 also gives each stack its own table, and BERT a second bias."""
    copies = {name: place.shape for place in places(other) for name in aliases(other, place)}
    if copies and _sizes(copies) <= _sizes(tensors) and _shows(config, other, tensors, copies):
        words = ", ".join(filter(None, (words, "untied copies of what is usually shared")))
        parts = count_parts(other) | {"untied copies": sum(map(math.prod, copies.values()))}
        yield Miscount(other, words, parts, "untied_head")


def _mistakes(config: Config, tensors: Shapes) -> Iterator[Cause]:
    """Single mistakes, the likeliest first. Each body has the parts that it would leave."""
    parts = count_parts(config)
    for wrong in wrong_settings(config, tensors):
        with suppress(UsageError):  # no such model can exist
            yield replace(wrong, body=count_parts(replace(config, **wrong.body)))
    for part, size in parts.items():
        if not (
            part.endswith("table") and (size // config.width, config.width) in tensors.values()
        ):
            yield mistake("missing_part", f"no {part}", parts | {part: 0})
    for stack, depth in config.stacks.items():
        for n in range(2 * depth + 1):
            size = n * layer(config, stack)
            words = f"{n} {stack} layers, not {depth}"
            yield mistake("layers", words, parts | {f"{stack} layers": size})

    weights, layers = shapes(config), sum(config.stacks.values())
    biases = [name for name in weights if name.endswith(".bias")]
    linear = [name for name in biases if name.removesuffix("bias") + "weight" in weights]
    projections = [name for name in linear if re.search("query|key|value", name)]
    amounts = {
        ("biases", f"no biases{where}"): -sum(math.prod(weights[name]) for name in names)
        for where, names in (
            ("", biases),
            (" in the linear layers", linear),
            (" in the norms", [name for name in biases if name not in linear]),
            (" in the queries, keys and values", projections),
        )
    }
    for times, sign in (("fewer", -1), ("more", 1)):
        amounts["norms", f"one norm {times}"] = sign * norm(config)
        amounts["norms", f"one norm {times} in each layer"] = sign * layers * norm(config)
    amounts["attentions", "an attention too many in each layer"] = layers * attention(config)
    if config.layout.positions == "relative_bias":
        table = config.buckets * config.heads
        amounts["relative_biases", "a table of relative biases in every layer"] = table * (
            layers - len(config.stacks)
        )
    if config.layout.query_key_norms:
        amounts["norms", "no norms on the queries and keys"] = -2 * layers * config.width_per_head
    if config.layout.branch_norms:
        amounts["norms", "no norms after the sub-layers"] = -2 * layers * norm(config)
    if config.has_lm_head:
        amounts["biases", "a bias in the language head"] = config.vocab_size
    for (name, words), amount in amounts.items():
        yield mistake(name, words, parts | {"other": amount})


def mistake(name: str, words: str, body: Any) -> Cause:
    return Cause(f"parameters.{name}", words, body)


def _setting(words: str, fields: dict[str, Any]) -> Cause:
    return mistake(next(iter(fields)), words, fields)


def wrong_settings(config: Config, tensors: Shapes) -> Iterator[Cause]:
    """Each body has the fields that differ, and the first of them names it."""
    if not config.tied:
        yield _setting("a tied head, where it should have its own table", {"tied": True})
    gate = "no gate" if config.gated else "a gate"
    yield _setting(f"{gate} in the feed-forward networks", {"gated": not config.gated})
    if config.layout.positions == "rotary":
        for n in range(1, config.heads + 1):
            yield _setting(
                f"{n} key heads, not {config.key_heads or config.heads}", {"key_heads": n}
            )
        for n in range(1, 2 * config.experts + 1):
            yield _setting(
                f"{n} experts, not {config.experts}", {"experts": n, "chosen_experts": 1}
            )
        if not config.attention_biases:
            yield _setting("biases in the attentions", {"attention_biases": True})
    if len(config.stacks) == 2:
        for n in range(1, 2 * config.layers + 1):
            yield _setting(
                f"{n} layers a stack, not {config.layers}", {"layers": n, "decoder_layers": 0}
            )
    for n in sorted({n for shape in tensors.values() for n in shape}):
        yield _setting(f"a vocabulary of {n:,}, not {config.vocab_size:,}", {"vocab_size": n})
        offset = config.layout.position_offset
        rows = config.max_length + offset
        yield _setting(f"{n:,} rows of positions, not {rows:,}", {"max_length": n - offset})
        yield _setting(
            f"a feed-forward width of {n:,}, not {config.inner_width:,}", {"inner_width": n}
        )
        for inner in (config.inner_width, n * config.inner_width // config.width):
            yield _setting(
                f"a width of {n:,}, not {config.width:,}", {"width": n, "inner_width": inner}
            )
        heads = f"heads {n:,} wide in all, not {config.attention_width:,}"
        yield _setting(heads, {"head_width": n // config.heads})
        if config.layout.positions == "relative_bias":
            yield _setting(f"{n:,} buckets, not {config.buckets}", {"buckets": n})
        if config.segments:
            yield _setting(f"{n:,} segments, not {config.segments}", {"segments": n})


def unmatched_tensors(config: Config, tensors: Shapes) -> list[str]:
    """Notes on the tensors of either side whose size the other side does not have as often."""
    fused = 3 * config.width * config.attention_width in _sizes(tensors)
    expected = shapes(config)
    if fused and 3 * config.attention_width != config.inner_width:
        expected = {
            name.replace(".query.", ".qkv."): (
                (*shape[:-1], 3 * shape[-1]) if ".query." in name else shape
            )
            for name, shape in expected.items()
            if not re.search(r"\.(key|value)\.", name)
        }
    return [_unmatched("Too many", tensors, expected), _unmatched("Too few", expected, tensors)]


def _unmatched(how: str, ours: Shapes, theirs: Shapes) -> str:
    examples = {math.prod(shape): (name, list(shape)) for name, shape in ours.items()}
    surplus = (_sizes(ours) - _sizes(theirs)).most_common(SHOWN)
    said = [f"{n} the size of {examples[size][0]} {examples[size][1]}" for size, n in surplus]
    return f"{how} tensors: {'; '.join(said)}." if said else ""


def _sizes(tensors: Shapes) -> Counter[int]:
    return Counter(map(math.prod, tensors.values()))
