"""The commands that measure and report: `benchmark`, `check`, `compare` and `inspect --card`."""
