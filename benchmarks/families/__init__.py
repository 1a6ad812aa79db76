"""Mistral, Gemma and Qwen3.5 at their published sizes, with random weights or none."""
