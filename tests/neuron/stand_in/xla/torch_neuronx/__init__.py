"""Stands in for the torch-neuronx of the xla route."""
