"""Exporting a head to ONNX, and running the file with ONNX Runtime."""
