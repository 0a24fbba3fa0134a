"""What it costs to export, start and hold a model, as opposed to how fast it then runs."""
