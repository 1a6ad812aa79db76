"""`jaxtrain benchmark`: one job in jaxtrain and in PyTorch, compared first and then timed."""
