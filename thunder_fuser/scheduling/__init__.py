"""Decides which values share a kernel, and how that kernel's threads cover them.

    graph --loops/--> problem, terms, loop domains --segments/--> groups of units --schedulers/--> schedules

The files at this level are what a scheduler is written against. It reads an `Analysis` and a `Target` with its
`Tuning`, and returns one of the schedules in a `Choice` with its cost. `arguments.py` and `settings.py` have what a
plan depends on beside the graph and the card.
"""
