"""How planning time grows with the size of a graph: python -m tests.scale.planning_time [OPS]

It times everything from the graph to the CUDA source, for OPS ops and for ten times as many.
"""

import gc
import sys
import time

from .families import FAMILIES, graph_of_size, plan

MAX_GROWTH = 15


def seconds_to_plan(family, ops, repeats):
    """Processor time, so that other work on the machine does not count. Nor does the heap that imports left."""
    graph, times = graph_of_size(family, ops), []
    gc.collect()
    gc.freeze()
    try:
        for _ in range(repeats):
            start = time.process_time()
            plan(graph)
            times.append(time.process_time() - start)
    finally:
        gc.unfreeze()
    return min(times)


def main(ops=500):
    print(f"| Graph | {ops:,} ops | {10 * ops:,} ops | Growth |\n|---|---|---|---|")
    worst = 0
    for family in FAMILIES:
        small, large = seconds_to_plan(family, ops, 2), seconds_to_plan(family, 10 * ops, 1)
        worst = max(worst, large / small)
        print(
            f"| {family.__name__.replace('_', ' ')} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |", flush=True
        )
    return int(worst > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
