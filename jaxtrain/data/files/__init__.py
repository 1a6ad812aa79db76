"""Finding files, and reading their bytes as text or as arrays."""
