"""Build TensorRT engines from a bundle. This package needs neither PyTorch nor `onnx`."""
