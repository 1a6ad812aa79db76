"""From a task's files to rows: find, index, split, encode, cut, lay out. Start at `tasks.py`."""
