"""Quantized matrices: their formats, and rounding to them."""
