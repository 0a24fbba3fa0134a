"""A loaded model in one process: its weights, its cache, and running the engine's steps on a back end."""
