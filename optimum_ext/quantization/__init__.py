"""Quantized matrices: their formats, and quantizing floats into them."""
