"""The export pipeline: compile a plan, validate it, and write an artifact."""
