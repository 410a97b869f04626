"""ONNX Runtime on a device: its library, its execution providers, and a model loaded in it."""
