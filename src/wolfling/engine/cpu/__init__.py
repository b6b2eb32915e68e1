"""The fused CPU back end: a program compiled by LLVM and run on torch's own threads."""
