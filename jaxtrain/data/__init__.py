"""Readers, tokenizers, samplers and the loader: NumPy and Grain."""
