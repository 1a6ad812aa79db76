"""lm-evaluation-harness on our language models, for `eval --harness`."""
