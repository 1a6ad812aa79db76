"""Flax NNX models, their losses and their samplers."""
