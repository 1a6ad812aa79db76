"""Models in the layout of the Hugging Face hub: finding, reading and writing them."""
