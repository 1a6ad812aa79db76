"""Running text, ready-made tokens, and the text that a record is written out as."""
