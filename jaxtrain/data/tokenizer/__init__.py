"""Tokenizers: opening, training and applying them."""
