"""The `diffusion` recipe: a transformer that learns to make images or latents from text."""
