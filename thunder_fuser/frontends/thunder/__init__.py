"""All knowledge of Thunder: what is claimed, the rules for composites, and the passes from a trace to regions."""

# First of all: if this is Thunder's first import, it ends by importing the executor and so every module here.
import thunder  # noqa: F401
