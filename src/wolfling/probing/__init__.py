"""Copying a model and running it on examples, for the code that needs more than its weights."""
