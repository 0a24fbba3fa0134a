"""Embedding sentences of mixed lengths, beside sentence-transformers and ONNX Runtime."""
