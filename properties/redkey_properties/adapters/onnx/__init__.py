"""ONNX graphs, as subjects."""

from redkey_properties.adapters.onnx.subject import from_onnx

__all__ = ["from_onnx"]
