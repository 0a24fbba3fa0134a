"""The OpenAI server, against its own engine."""
