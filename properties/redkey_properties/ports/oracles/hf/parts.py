"""A model's modules, told apart by what transformers calls them in all its architectures."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers.activations import ACT2CLS

OTHER_MEDIA = re.compile(r"vision|visual|image|video|audio|speech|multi_?modal|vq_?")

_ATTENTION = re.compile(r"(Attention|Attn|MLA)$")
_EXPERT_NUMBER = re.compile(r"(?<=expert_)\d+|(?<=experts\.)\d+")
_ACTIVATIONS = {kind for kind in ACT2CLS.values() if isinstance(kind, type)}


@dataclass(frozen=True, eq=False)
class Part:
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
        """It matches this part's name, and that of its like in every layer."""
        layer = "" if self.layer is None else r"\d+\."
        return rf"^\w+\.{layer}{re.escape(self.label)}$"

    @property
    def word(self) -> str:
        return self.label.rpartition(".")[2]

    @property
    def kind(self) -> str:
        return type(self.module).__name__


def parts_of(model: Any, stacks: tuple[str, ...]) -> list[Part]:
    modules = {n: module for n, module in model.named_modules() if not OTHER_MEDIA.search(n)}
    lists = [f"{name}." for name, each in modules.items() if isinstance(each, torch.nn.ModuleList)]
    parts = []
    for path, module in modules.items():
        stack = stacks[0] if len(stacks) == 1 else next((s for s in stacks if s in path), "")
        layers = next((start for start in lists if path.startswith(start)), "")
        number, _, label = path.removeprefix(layers).partition(".")
        if layers:  # XLM has a list for each kind of part
            label = _EXPERT_NUMBER.sub("*", label) or layers.split(".")[-2]
            parts.append(Part(module, stack, int(number), label))
        else:
            parts.append(Part(module, stack, None, path))
    return parts


def is_attention(part: Part) -> bool:
    """The innermost module of that name, which computes the scores."""
    if not _ATTENTION.search(part.kind):
        return False
    return not any(_ATTENTION.search(type(child).__name__) for child in part.module.children())


def is_norm(part: Part) -> bool:
    return "Norm" in part.kind and not any(True for _ in part.module.children())


def is_table(part: Part) -> bool:
    return isinstance(part.module, torch.nn.Embedding)


def is_token_table(part: Part) -> bool:
    names = r"embed_tokens|word_embeddings?|wte|embed_in|tok_embeddings|tokens_embed|shared|w"
    return is_table(part) and bool(re.fullmatch(f"{names}|embeddings?", part.word))


def is_activation(part: Part) -> bool:
    return type(part.module) in _ACTIVATIONS


def weight_of(part: Part, name: str = "weight") -> Any:
    """Its own parameter or buffer of that name, or None."""
    return part.module._parameters.get(name, part.module._buffers.get(name))


def main_output(output: Any) -> Any:
    """The tensor in what a module returns. An answer's start and end become one, [B,T,2]."""
    if hasattr(output, "start_logits"):
        return torch.stack([output.start_logits, output.end_logits], dim=-1)
    return output if isinstance(output, torch.Tensor) else output[0]
