"""The cpu back end: graphs traced into programs of kernel calls, which an interpreter runs a whole step at a time."""
