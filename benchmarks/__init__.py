"""Measures thunder_fuser beside its peers. README.md in this folder has the commands and the method."""
