"""Recipes turn a config into a model, a loss, tasks and a sampler."""
