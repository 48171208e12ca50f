"""The flight recorder: each process keeps its recent calls of fusions in a file that outlives a crash.

layout.py      what the file holds, and where
sites.py       decides what an executable records of its compilations and launches
recorder.py    writes this process's file
records.py     finds, reads and prunes the files of all processes
"""
