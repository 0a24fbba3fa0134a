"""Inferentia and Trainium. Only xla.py and native.py call the Neuron SDK."""
