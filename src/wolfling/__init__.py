"""Fast, small, constrained PyTorch optimizers."""
