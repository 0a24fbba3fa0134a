"""The command line: one file for each command. Building the parsers loads neither torch nor transformers."""
