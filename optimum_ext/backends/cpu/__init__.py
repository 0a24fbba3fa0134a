"""The cpu back end: graphs compiled by AOTInductor, on symbolic shapes, around our C++ kernels."""
