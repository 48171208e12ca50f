"""Runs a fusion's graph: finds or makes a plan for each call, loads its kernels, and launches them.

`executable.py` is the way in. This file imports nothing, because the command line uses `atomic_files`, `errors` and
`streams` without torch.
"""
