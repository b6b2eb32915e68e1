"""Machine code from Python: an LLVM builder, the target and torch's threads."""
