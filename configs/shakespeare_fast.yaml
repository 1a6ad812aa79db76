# The loss of shakespeare_char.yaml in a tenth of the steps, with a quarter of the weights.
#   jaxtrain --config configs/shakespeare_fast.yaml --data tinyshakespeare.txt
run_dir: runs/shakespeare_fast
data:
  tasks:
    shakespeare: {path: tinyshakespeare.txt}
  val_fraction: 0.1
  batch_size: 16
  seq_len: 64
tokenizer: {kind: char}
model:
  d_model: 96
  num_heads: 3
  num_layers: 2
  d_ff: 192
  qk_norm: true
  tie_embeddings: false
optimizer:
  name: muon
  lr: 0.012
  momentum: 0.8
  betas: [0.8, 0.95]
  weight_decay: 0
  schedule: wsd
  warmup_steps: 0
  decay_fraction: 0.7
train: {steps: 200}
samples: {every: 0}
