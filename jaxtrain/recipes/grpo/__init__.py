"""Reinforcement learning from reward functions."""
