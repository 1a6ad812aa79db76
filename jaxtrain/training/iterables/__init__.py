"""Training from batches that jaxtrain does not make: a DataLoader, Grain, or any iterable."""
