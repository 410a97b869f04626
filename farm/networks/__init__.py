"""ONNX networks: their shapes, their standard form, and ONNX Runtime's answers for them."""
