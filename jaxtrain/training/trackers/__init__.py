"""Weights & Biases and MLflow. Their clients run in a process of their own, `relay.py`."""
