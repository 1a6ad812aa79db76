"""Compiles a job for an NVIDIA card that is not there, and reads what the compiler made."""
