"""Writing networks as ONNX, quantising them, and running them in onnxruntime."""
