"""A causal transformer, its loss and its sampler."""
