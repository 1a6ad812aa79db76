"""The config: its schema, loading, overrides and comparison."""
