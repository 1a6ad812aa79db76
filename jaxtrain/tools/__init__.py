"""What `benchmark`, `check`, `compare`, `eval --harness` and `inspect --card` run."""
