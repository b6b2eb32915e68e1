"""The experiments of both papers, as `wolfling reproduce` runs them."""
