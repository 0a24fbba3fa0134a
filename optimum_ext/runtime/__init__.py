"""A loaded model: its weights, graphs and KV, and the calls that users make on it."""
