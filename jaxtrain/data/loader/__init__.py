"""From sources of rows to batches: samplers, collation, read-ahead and `TaskLoader`."""
