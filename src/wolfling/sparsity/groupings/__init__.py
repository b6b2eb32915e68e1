"""What is kept or removed as one. Each file scores its groups, and zeroes those that go."""
