"""Products with a sparse matrix, as a linear layer or a convolution, and their gradients.

Python makes the plans, and imports without llvmlite:

    pattern     where the nonzeros are
    window      the shape of a convolution's kernel
    caches      the sizes of the processor's caches
    tiling      how the output is cut up for the registers and the caches
    schedule    the order in which the nonzeros are read
    job         what a kernel is told of all that
    product     runs the kernels on tensors

These write the kernels:

    locating    where each lane of a tile is read and written
    packing     copies tiles in and out
    shuffles    transposes vectors, and sums their lanes
    products    the arithmetic
    modules     the loops around those, and the entry points
"""
