"""Checking a model's logits against a reference: transformers, or the logits that an artifact stores."""
