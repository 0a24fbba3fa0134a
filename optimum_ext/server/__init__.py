"""The OpenAI API. The front end speaks HTTP and text, and sends jobs of token ids to replicas, which step a model."""
