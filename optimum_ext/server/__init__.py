"""The OpenAI API. The front speaks HTTP and text, and hands jobs on token ids to replicas, which step a model."""
