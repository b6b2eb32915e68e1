"""Experiments on the optimizers: tasks, a training loop, reports and the command line."""
