"""The `torch.optim.Optimizer` classes: one base that does the work, and thin named subclasses."""
