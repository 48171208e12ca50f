"""What runs in each call beside the fusions: attention, the link to autograd, and CUDA graphs."""
