"""A prepared ONNX model becomes a typed graph."""
