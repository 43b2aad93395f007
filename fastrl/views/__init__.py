"""What is made from saved runs: plots, videos and ONNX models."""
