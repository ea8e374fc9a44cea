"""llama.cpp with its converter, as a port of each family that it accepts."""

from converters import to_gguf

import redkey


def port(family, **facts):
    return redkey.Port(load, family=family, name=f"llama.cpp {family}", **facts)


def load(folder):
    return redkey.from_gguf(to_gguf(folder))


llama, mistral, mixtral, qwen2, qwen3 = map(port, ["llama", "mistral", "mixtral", "qwen2", "qwen3"])
# llama.cpp reads GELU from a table in half precision, even for weights in float32.
bert, roberta, gpt2, gemma2, t5 = (
    port(family, precision="float16") for family in ["bert", "roberta", "gpt2", "gemma2", "t5"]
)
