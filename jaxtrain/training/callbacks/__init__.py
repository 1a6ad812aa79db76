"""Host-side hooks around the step, and the built-in callbacks."""
