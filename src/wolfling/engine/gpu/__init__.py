"""The CUDA back end: one Triton kernel for all the tensors of a separable program."""
