"""Plants faults in real bfloat16 checkpoints, and prints where `--against` places each.

Run it with `python docs/planted_inside.py [WORD ...]`. It exits with 1 if a fault is missed or
misplaced, or if an honest twin raises an alarm.
"""

import copy
import sys
import time
from functools import cache

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import redkey

CHECKPOINTS = {
    "llama": (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": (hf.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "bert": (hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "t5": (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
}
LENGTH = 67


def load(family, dtype=torch.bfloat16, **options):
    builder, name = CHECKPOINTS[family]
    return builder.from_pretrained(name, dtype=dtype, **options).eval()


@cache
def original(family):
    return load(family, torch.float32)


def linear(*parts):
    """One projection that holds several."""
    fused = nn.Linear(1, 1, bias=False)
    fused.weight = nn.Parameter(torch.cat([part.weight for part in parts]))
    return fused


class Mixer(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.qkv, self.out = linear(theirs.q_proj, theirs.k_proj, theirs.v_proj), theirs.o_proj
        self.scaling, self.base = theirs.scaling, 1e5

    def forward(self, x):  # [B,T,D]
        heads = self.qkv(x).unflatten(2, (-1, 64)).transpose(1, 2)  # [B,15,T,64]
        angles = torch.arange(x.shape[1])[:, None] * self.base ** -(torch.arange(32) / 32)
        turned = torch.complex(*heads[:, :12].float().chunk(2, 3)) * (1j * angles).exp()
        query, key = torch.cat([turned.real, turned.imag], 3).to(x.dtype).split([9, 3], 1)
        mixed = F.scaled_dot_product_attention(
            query, key, heads[:, 12:], is_causal=True, scale=self.scaling, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.up, self.down = linear(theirs.gate_proj, theirs.up_proj), theirs.down_proj
        self.activation = F.silu

    def forward(self, x):
        gate, up = self.up(x).chunk(2, 2)
        return self.down(self.activation(gate) * up)


class Block(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.norm1, self.norm2 = theirs.input_layernorm, theirs.post_attention_layernorm
        self.mixer, self.dense, self.branch = Mixer(theirs.self_attn), Dense(theirs.mlp), 1

    def forward(self, x):
        x = x + self.branch * self.mixer(self.norm1(x))
        return x + self.dense(self.norm2(x))


def handwritten():
    """SmolLM2 with other names, fused projections and fewer modules."""
    theirs = load("llama")
    parts = theirs.model.embed_tokens, *map(Block, theirs.model.layers), theirs.model.norm
    return nn.Sequential(*parts, theirs.lm_head).eval()


def setting(name, value):
    return lambda module: setattr(module, name, value)


def scaled(name, factor):
    return lambda module: setattr(module, name, getattr(module, name) * factor)


def zeroed(*index):
    return lambda module: module.weight.data[index].zero_()


def gains_rolled(module):
    module.weight.data = module.weight.data.roll(1)


def bias_lost(module):
    module.bias.data.zero_()


def heads_swapped(module):
    module.weight.data[:128] = module.weight.data[:128].roll(64, 0)


ALL, HEAD = slice(None), slice(64)
# The model, the module that is changed, and the change.
FAULTS = [
    ("llama", "model.layers.12.self_attn.o_proj", zeroed(ALL, HEAD)),
    ("llama", "model.layers.11.self_attn", scaled("scaling", 1.2)),
    ("llama", "model.layers.17.mlp", setting("act_fn", nn.GELU())),
    ("llama", "model.layers.20.input_layernorm", gains_rolled),
    ("llama", "model.layers.25.self_attn.k_proj", heads_swapped),
    ("llama", "model.layers.5.mlp.up_proj", zeroed(slice(16))),
    ("llama", "model.layers.0.input_layernorm", setting("variance_epsilon", 1e-2)),
    ("handwritten", "9.mixer", scaled("scaling", 0.8)),
    ("handwritten", "14.mixer", setting("base", 1e4)),
    ("handwritten", "21.dense", setting("activation", F.gelu)),
    ("handwritten", "7.mixer.out", zeroed(ALL, HEAD)),
    ("handwritten", "16", setting("branch", 0.7)),
    ("handwritten", "26.mixer.qkv", heads_swapped),
    ("gpt2", "transformer.h.3.attn.c_proj", zeroed(HEAD)),
    ("gpt2", "transformer.h.4.mlp", setting("act", nn.ReLU())),
    ("gpt2", "transformer.h.2.ln_2", bias_lost),
    ("gpt2", "transformer.h.1.attn", scaled("scaling", 1.2)),
    ("gpt2", "transformer.h.5.mlp.c_fc", bias_lost),
    ("gpt2", "transformer.h.0.ln_1", setting("eps", 1e-2)),
    ("bert", "encoder.layer.2.attention.output.dense", zeroed(ALL, slice(32))),
    ("bert", "encoder.layer.3.intermediate", setting("intermediate_act_fn", nn.SiLU())),
    ("bert", "encoder.layer.4.attention.self", scaled("scaling", 0.85)),
    ("bert", "encoder.layer.1.attention.self.value", bias_lost),
    ("bert", "embeddings.LayerNorm", setting("eps", 1e-4)),
    ("bert", "embeddings.token_type_embeddings", zeroed(0)),
    ("t5", "encoder.block.3.layer.0.SelfAttention.o", zeroed(ALL, HEAD)),
    ("t5", "decoder.block.2.layer.2.DenseReluDense", setting("act", nn.LeakyReLU(0.02))),
    ("t5", "decoder.block.4.layer.1.EncDecAttention.v", heads_swapped),
    ("t5", "encoder.block.5.layer.1.layer_norm", gains_rolled),
]


def under_autocast(family):
    model = copy.deepcopy(original(family))
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


TWINS = {
    "eager": lambda family: load(family, attn_implementation="eager"),
    "usual": load,
    "cast": lambda family: copy.deepcopy(original(family)).bfloat16(),
    "compiled": lambda family: torch.compile(load(family), dynamic=True),
    "autocast": under_autocast,
}


def compared(model, family):
    if family == "handwritten":
        family, facts = "llama", {"vocab_size": 49_152, "max_length": LENGTH, "arrays": "torch"}
        subject = redkey.Decoder(model, **facts)
    else:
        subject = redkey.from_transformers(model, max_length=LENGTH)
    against = redkey.from_transformers(original(family))
    start = time.process_time()
    report = redkey.check(subject, against=against, claims="numerics.original")
    return report.results[-1], f"{time.process_time() - start:.0f} s"


def placing(planted, named):
    """A module that holds the planted one is vague, and any other is wrong."""
    if f"{named}.".startswith(f"{planted}."):
        return "placed"
    return "vague" if not named or planted.startswith(f"{named}.") else "MISPLACED"


def outcomes(words):
    for family, module, change in FAULTS:
        if all(word in f"fault {family} {module}" for word in words):
            model = handwritten() if family == "handwritten" else load(family)
            change(model.get_submodule(module))
            result, took = compared(model, family)
            outcome = placing(module, result.module) if result.verdict == "fail" else "MISSED"
            yield outcome, family, module, "->", result.module, took
    twins = [(family, name) for family in CHECKPOINTS for name in TWINS]
    for family, name in [*twins, ("handwritten", "")]:
        if all(word in f"twin {family} {name}" for word in words):
            result, took = compared(TWINS[name](family) if name else handwritten(), family)
            alarm = "" if result.verdict == "pass" else result.message
            yield "ALARM" if alarm else "passed", family, name, took, alarm


if __name__ == "__main__":
    mistakes = 0
    for outcome, *details in outcomes(sys.argv[1:]):
        print(outcome, *details, flush=True)
        mistakes += outcome.isupper()
    sys.exit(bool(mistakes))
