"""Callbacks that show or store what a run logs."""
