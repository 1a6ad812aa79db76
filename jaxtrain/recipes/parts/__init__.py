"""The public parts that recipes for text are made of: settings, data, the model, the sampler."""
