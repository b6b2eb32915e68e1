"""Compressing trained models from unlabelled inputs: `prune(data=...)` and `distill`."""
