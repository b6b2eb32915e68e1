"""Writes a graph as one LLVM module.

site        the value of a formula at one position
loops       elementwise steps and reductions
products    the steps around the dense and the sparse kernel
attention   attention, from two dense products
schedule    the order of the steps, and the threads that share them
interface   the functions of the C header, and all their checks
"""
