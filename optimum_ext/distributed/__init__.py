"""A model over several ranks. Rank 0 has the engine, and sends each step to the others, which all run their part."""
