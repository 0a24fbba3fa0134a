"""Architectures, each written once as a pure function over the ops."""
