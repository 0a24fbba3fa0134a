"""What a model should compute, by transformers or by what an artifact keeps, and how far from it is wrong."""
