"""Inferentia and Trainium. Only xla.py, native.py and the two files of kernels call the Neuron SDK."""
