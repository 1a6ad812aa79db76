"""A language model's tasks, from text, token files or records. Start at `tasks.py`."""
