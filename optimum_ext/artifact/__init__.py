"""Our format: reading, writing, encrypting and publishing artifacts, and the compile cache."""
