"""Lower precision for float models: a rewrite from ONNX to ONNX, within a budget for error."""
