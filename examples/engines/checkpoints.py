"""Tiny checkpoints with random weights, made by transformers alone."""

import torch
import transformers
from tokenizers import Tokenizer, models

VOCAB = 96
WORDS = ["<pad>", "</s>", "<s>", "<unk>", *(f"w{n}" for n in range(4, VOCAB))]
_COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_AUTOS = {"bert": "AutoModel", "t5": "AutoModelForSeq2SeqLM"}


def save(folder, family, width=64, **options):
    """Writes a checkpoint and its tokenizer, and returns the model."""
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "t5":
        sizes |= {"d_kv": width // 2, "d_ff": width, "num_decoder_layers": 2, "n_positions": 64}
        sizes |= {"decoder_start_token_id": 0}
    else:
        sizes |= {"intermediate_size": width, "max_position_embeddings": 64}
        sizes |= {"initializer_range": width**-0.5}
    if family not in ("bert", "gpt2", "t5"):
        sizes |= {"num_key_value_heads": 1, "head_dim": width // 2}
    if family == "gpt2":
        sizes |= {"n_ctx": 64}  # an old key, which llama.cpp's converter reads
    if family == "gemma2":
        sizes |= {"query_pre_attn_scalar": width // 2}
    config = transformers.AutoConfig.for_model(family, **_COMMON | sizes | options)
    torch.manual_seed(0)
    auto = getattr(transformers, _AUTOS.get(family, "AutoModelForCausalLM"))
    model = auto.from_config(config, attn_implementation="eager").eval()  # sdpa has no cap
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # they start at zero
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)

    words = models.WordLevel({word: token for token, word in enumerate(WORDS)}, "<unk>")
    roles = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token"), WORDS, strict=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **roles)
    tokenizer.save_pretrained(folder)
    return model
