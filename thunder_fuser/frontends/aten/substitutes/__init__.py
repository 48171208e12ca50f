"""Calls of torch functions that AOTAutograd sees as one op, so that their forward and gradient are ours to define."""
