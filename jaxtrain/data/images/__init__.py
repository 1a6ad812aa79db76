"""Pictures, captions and latents. A diffusion model's tasks start at `tasks.py`."""
