"""From a checkpoint or an artifact, and settings, to a checked plan, compiled graphs and a new artifact."""
