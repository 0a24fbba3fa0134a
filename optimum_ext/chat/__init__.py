"""From messages to tokens, and from a reply's text to its parts. Nothing here loads torch or transformers."""
