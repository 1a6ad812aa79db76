"""Sets runs, and logs of other trainers, side by side. Imports no JAX."""
