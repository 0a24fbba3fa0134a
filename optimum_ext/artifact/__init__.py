"""Files: checkpoints and artifacts, on disk and on the Hub, and the compile cache."""
