"""ONNX library for the built-in plugins: graph surgery, sessions, export and the torch executor."""
