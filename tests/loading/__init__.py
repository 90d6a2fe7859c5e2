"""How a model's files and caches reach the nodes."""
