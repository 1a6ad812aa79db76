"""A seeded campaign of faults against real runs. docs/faults.md has the method."""
