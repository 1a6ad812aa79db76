"""`recipe: vlm` on the real SmolVLM: a data set to try it on, and checks against transformers."""
