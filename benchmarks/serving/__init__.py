"""The engine under load: prefixes, continuous batching, speculation, and what the host adds to a step."""
