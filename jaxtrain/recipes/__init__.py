"""Recipes turn a config into a model, a loss, data and what else they can do.

Each built-in recipe is a folder. The files beside them serve every recipe alike.
"""
