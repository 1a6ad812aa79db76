"""From a name to a model and back: sources, families, adapters, exports. Start at `source.py`."""
