"""Translates Thunder's traces to programs, and back. `fusion_pass.py` is the place to start reading."""

# This comes first. If it is Thunder's first import, it ends by importing the executor, and so every module here.
import thunder  # noqa: F401
