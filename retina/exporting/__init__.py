"""Export to ONNX and OpenVINO, and its verification."""
