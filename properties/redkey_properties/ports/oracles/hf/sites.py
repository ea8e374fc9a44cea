"""A model's modules, told apart by what transformers calls them in all its architectures."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers.activations import ACT2CLS

OTHER_MEDIA = re.compile(r"vision|visual|image|video|audio|speech|multi_?modal|vq_?")

_ATTENTION = re.compile(r"(Attention|Attn|MLA)$")
_EXPERT_NUMBER = re.compile(r"(?<=expert_)\d+|(?<=experts\.)\d+")
_WIDTH = 8  # for a norm that takes any
_ACTIVATIONS = {kind for kind in ACT2CLS.values() if isinstance(kind, type)}


@dataclass(frozen=True, eq=False)
class Site:
    """A module in which a fault may sit."""

    module: Any
    stack: str  # empty if two stacks share it
    layer: int | None
    label: str  # its path, from its layer if it is in one: "self_attn.q_norm"

    @property
    def name(self) -> str:
        """What a fault's place is matched against: "decoder.0.self_attn.q_norm"."""
        layer = "" if self.layer is None else f"{self.layer}."
        return f"{self.stack or 'shared'}.{layer}{self.label}"

    @property
    def pattern(self) -> str:
        """It matches this site's name, and that of its like in every layer."""
        layer = "" if self.layer is None else r"\d+\."
        return rf"^\w+\.{layer}{re.escape(self.label)}$"

    @property
    def word(self) -> str:
        return self.label.rpartition(".")[2]

    @property
    def kind(self) -> str:
        return type(self.module).__name__

    @cached_property
    def ignores_a_shift(self) -> bool:
        """Of a norm: whether it gives the same when a constant is added to all its features."""
        weight = weight_of(self)
        shape = getattr(self.module, "normalized_shape", _WIDTH if weight is None else weight.shape)
        x = torch.ones(shape, dtype=getattr(weight, "dtype", None))[None, None]
        x[..., ::2] = -1
        try:
            with torch.no_grad():
                plain, shifted = self.module(x), self.module(x + 4)
        except Exception:  # it takes more than a vector, and so is no plain LayerNorm
            return False
        return bool((shifted - plain).norm() < plain.norm() / 10)


def sites_of(model: Any, stacks: tuple[str, ...]) -> list[Site]:
    modules = {n: module for n, module in model.named_modules() if not OTHER_MEDIA.search(n)}
    lists = [f"{name}." for name, each in modules.items() if isinstance(each, torch.nn.ModuleList)]
    sites = []
    for path, module in modules.items():
        stack = stacks[0] if len(stacks) == 1 else next((s for s in stacks if s in path), "")
        layers = next((start for start in lists if path.startswith(start)), "")
        number, _, label = path.removeprefix(layers).partition(".")
        if layers:  # XLM has a list for each kind of module
            label = _EXPERT_NUMBER.sub("*", label) or layers.split(".")[-2]
            sites.append(Site(module, stack, int(number), label))
        else:
            sites.append(Site(module, stack, None, path))
    return sites


def is_attention(site: Site) -> bool:
    """The innermost module of that name, which computes the scores."""
    if not _ATTENTION.search(site.kind):
        return False
    return not any(_ATTENTION.search(type(child).__name__) for child in site.module.children())


def is_norm(site: Site) -> bool:
    return "Norm" in site.kind and not any(True for _ in site.module.children())


def is_table(site: Site) -> bool:
    return isinstance(site.module, torch.nn.Embedding)


def is_token_table(site: Site) -> bool:
    names = r"embed_tokens|word_embeddings?|wte|embed_in|tok_embeddings|tokens_embed|shared|w"
    return is_table(site) and bool(re.fullmatch(f"{names}|embeddings?", site.word))


def is_activation(site: Site) -> bool:
    return type(site.module) in _ACTIVATIONS


def weight_of(site: Site, name: str = "weight") -> Any:
    """Its own parameter or buffer of that name, or None."""
    return site.module._parameters.get(name, site.module._buffers.get(name))


def main_output(output: Any) -> Any:
    """The tensor in what a module returns. An answer's start and end become one, [B,T,2]."""
    if hasattr(output, "start_logits"):
        return torch.stack([output.start_logits, output.end_logits], dim=-1)
    return output if isinstance(output, torch.Tensor) else output[0]
