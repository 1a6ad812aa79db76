"""The `lm` recipe: a causal transformer that learns to predict the next token."""
