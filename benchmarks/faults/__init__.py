"""A seeded campaign of faults against real runs. docs/reference/faults.md has the method."""
