"""llama.cpp with its converter, as a port of each family that it accepts."""

from converters import to_gguf

import redkey


def port(family):
    return redkey.Port(load, family=family, name=f"llama.cpp {family}")


def load(folder):
    return redkey.from_gguf(to_gguf(folder))


bert, roberta, gpt2, t5, flan_t5 = map(port, ["bert", "roberta", "gpt2", "t5", "flan-t5"])
gemma2 = port("gemma2")
llama, mistral, mixtral, qwen2, qwen3 = map(port, ["llama", "mistral", "mixtral", "qwen2", "qwen3"])
