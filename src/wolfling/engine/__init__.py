"""Runs a rule over many tensors. It knows no optimizer by name."""
