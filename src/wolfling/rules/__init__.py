"""The mathematics of each optimizer: how a gradient becomes an unconstrained move."""
