"""Runs a fixed sequence of matrix operations on each of many matrices, in one native call.

A small product takes less time than torch needs to dispatch it. So `recording` lists the
operations once for each shape, `kernel` is the code that goes through such a list, and `running`
shares the matrices among the threads. One kernel serves every shape and every sequence.
"""
