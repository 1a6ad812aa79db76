# The model of own_torch_model.py, in jaxtrain's words.
data:
  tasks:
    manual: {path: "builtin:python-manual"}
  batch_size: 16
  seq_len: 128
tokenizer: {kind: char}
model:
  d_model: 128
  num_heads: 4
  num_layers: 2
  positions: learned
  norm: layernorm
  activation: gelu
  bias: true
  tie_embeddings: false
optimizer: {lr: 1e-3}
