"""Attention: a portable form, and fused kernels for accelerators."""
