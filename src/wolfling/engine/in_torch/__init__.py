"""The back ends that run a program as torch operations, on any device."""
