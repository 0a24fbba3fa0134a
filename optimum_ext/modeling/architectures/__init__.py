"""One file for each model_type, found by its name. Each has a `build(config) -> Decoder`."""
