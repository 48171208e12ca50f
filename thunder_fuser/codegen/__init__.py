"""From a scheduled segment to CUDA source and launches."""
