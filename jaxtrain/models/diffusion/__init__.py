"""A diffusion transformer, its objective and its noise schedules."""
