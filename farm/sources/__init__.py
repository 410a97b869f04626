"""A name, file or address becomes ONNX."""
