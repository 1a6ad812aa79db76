"""A run's checkpoints: writing, verifying, choosing and deleting them."""
