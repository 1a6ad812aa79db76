# nanoGPT's CPU recipe for tiny Shakespeare (data/tinyshakespeare/input.txt in karpathy/char-rnn).
#   jaxtrain --config configs/shakespeare_char.yaml --data tinyshakespeare.txt
run_dir: runs/shakespeare_char
data:
  tasks:
    shakespeare: {path: tinyshakespeare.txt}
  val_fraction: 0.1
  batch_size: 12
  seq_len: 64
  stride: 1 # Like nanoGPT, start a window anywhere.
tokenizer: {kind: char}
model:
  d_model: 128
  num_heads: 4
  num_layers: 4
  d_ff: 512
  dropout: 0
  positions: learned
  norm: layernorm
  activation: gelu
  bias: false
  tie_embeddings: true
optimizer:
  name: adamw
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 100
  min_lr_ratio: 0.1
train: {steps: 2000, log_every: 100}
samples: {every: 2000, max_new_tokens: 200}
