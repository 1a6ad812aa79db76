"""A functional JAX/Flax training library."""

__version__ = "0.1.0"
