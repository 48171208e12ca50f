"""Records calls of fusions, writes them as repro scripts, replays those, and checks results against a reference.

This file imports nothing, because `thunder-fuser extract` uses `script_text` and `script_files` without torch.
"""
