"""The loop-level IR that both backends print."""
