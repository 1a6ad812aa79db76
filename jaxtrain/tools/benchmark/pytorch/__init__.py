"""PyTorch's side. It imports no JAX, so that its process holds only PyTorch's memory."""
