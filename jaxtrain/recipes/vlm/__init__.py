"""The `vlm` recipe: a pretrained vision-language model, tuned on pictures with texts."""
