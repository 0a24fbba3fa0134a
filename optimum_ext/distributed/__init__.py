"""A model over several ranks. Rank 0 has the engine and sends each step to the others, and all run their shard."""
