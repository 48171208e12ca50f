"""A fusion executor for Lightning Thunder."""
