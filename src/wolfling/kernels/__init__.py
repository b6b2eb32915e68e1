"""Matrix products as generated machine code. Nothing here knows of torch's layers."""
