"""Optimum's ONNX export with onnxruntime, as a port of each family that it accepts."""

from converters import to_onnx

import redkey


def port(family):
    return redkey.Port(load, family=family, name=f"Optimum {family}")


def load(folder):
    return redkey.from_onnx(to_onnx(folder))


bert, roberta, gpt2 = map(port, ["bert", "roberta", "gpt2"])
t5, flan_t5, bart = map(port, ["t5", "flan-t5", "bart"])
llama, mistral, qwen2, qwen3, gemma2 = map(port, ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
