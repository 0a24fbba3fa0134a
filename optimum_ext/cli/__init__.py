"""The command line: one file a command. Building the parsers loads neither torch nor transformers."""
