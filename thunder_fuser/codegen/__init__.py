"""From a scheduled segment to CUDA source and launches.

Each kind of schedule has a lowering, `lower_*.py`, which maps the segment's loop axes to blocks, threads and lanes. It
builds a kernel in the typed IR of `kernel_ir/` through a `KernelBuilder`, and calls the device library in `prelude/`
through `intrinsics.py`. The lowerings share these parts, from the outermost loop to the innermost:

    row_kernel.py   a block's rows, for both forms of row kernel
    row_passes.py   the passes over a row
    scans.py        the scans that a pass needs, one batch at a time
    holding.py      the operands that a thread keeps in registers or shared memory meanwhile
    row_cover.py    a row as whole vectors and single elements at its edges
    thread_loop.py  the loop over one thread's positions
    work.py         the stores and the reductions at one position
    emitter.py      the values that these need, and the loop over a vector's lanes
"""
