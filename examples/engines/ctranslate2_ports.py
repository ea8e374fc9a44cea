"""CTranslate2 with its converter, as a port of each family that it accepts."""

from converters import to_ctranslate2

import redkey


def port(family, **facts):
    return redkey.Port(load, family=family, name=f"CTranslate2 {family}", **facts)


def load(folder):
    return redkey.from_ctranslate2(to_ctranslate2(folder))


bert, roberta, gpt2 = map(port, ["bert", "roberta", "gpt2"])
llama, mistral, qwen2, qwen3, gemma2 = map(port, ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
# A Translator puts the first token of a target in place itself.
t5, flan_t5, bart = (port(family, fixed_start=True) for family in ["t5", "flan-t5", "bart"])
