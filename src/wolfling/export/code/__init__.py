"""Writes a graph as one LLVM module.

memory      where each buffer lies
site        the value of a formula at one position
loops       elementwise steps and reductions
dense       the step around the dense kernel
sparse      the step around the sparse kernel
attention   attention, from two dense products
schedule    the order of the steps, and the threads that share them
guards      the checks of the processor and of the weights
interface   the functions of the C header, and all their checks
"""
