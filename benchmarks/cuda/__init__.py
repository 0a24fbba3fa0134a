"""The cuda back end beside transformers, on models with random weights."""
