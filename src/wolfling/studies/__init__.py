"""The project's own evidence: `wolfling reproduce` and `wolfling bench`."""
