"""What leaves rltrain from a saved run: an ONNX policy, or a video."""
