"""How planning time grows with the size of a graph: python -m tests.scale.planning_time [OPS]

It times everything from the graph to the CUDA source, for OPS ops and for ten times as many.
"""

import gc
import sys
import time

from .families import FAMILIES, graph_of_size, plan

MAX_GROWTH = 15


def seconds_to_plan(graph, count):
    """Processor time, so that other work on the machine does not count. Nor does the heap that imports left."""
    gc.collect()
    gc.freeze()
    try:
        start = time.process_time()
        for _ in range(count):
            plan(graph)
        return (time.process_time() - start) / count
    finally:
        gc.unfreeze()


def small_and_large(family, ops, rounds):
    """The best times for `ops` ops and for ten times as many.

    A busy machine's speed varies, so the two take turns, and are timed for equally long.
    """
    small, large = graph_of_size(family, ops), graph_of_size(family, 10 * ops)
    times = [(seconds_to_plan(small, 10), seconds_to_plan(large, 1)) for _ in range(rounds)]
    return tuple(map(min, zip(*times, strict=True)))


def main(ops=500):
    print(f"| Graph | {ops:,} ops | {10 * ops:,} ops | Growth |\n|---|---|---|---|")
    worst = 0
    for family in FAMILIES:
        small, large = small_and_large(family, ops, 1)
        worst = max(worst, large / small)
        print(
            f"| {family.__name__.replace('_', ' ')} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |", flush=True
        )
    return int(worst > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
