"""Direct preference optimization: tuning on pairs of a better and a worse answer."""
