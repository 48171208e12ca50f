"""Which values share a kernel, and in what order the kernels run."""
