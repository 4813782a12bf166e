"""What leaves a saved run: a policy to act with, an ONNX file, a video or a dataset."""
