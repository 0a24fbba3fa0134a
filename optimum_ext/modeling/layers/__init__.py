"""Layers are frozen dataclasses of numbers. Each declares its weights, and is called with them."""
