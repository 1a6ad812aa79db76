"""jaxtrain against PyTorch, step for step. Run it as `python -m benchmarks.versus_torch`."""
