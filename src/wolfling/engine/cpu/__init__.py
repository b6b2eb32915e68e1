"""The fused back end: a program as LLVM code, with one call for all the tensors of a bucket.

Writing a kernel: `kernel` (a function for each pass), `worker` (its loops), and their helpers
`tables`, `reductions`, `blocks` and `fission`.
Running one: `bucket`, `addresses` with its `guard`, `launch` on a `frame`, and `calls` with `topk`.
`rows` does both for sparse gradients.
"""
