"""ONNX graphs, as subjects."""
