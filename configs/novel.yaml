# A small GPT for one novel, with the settings of the usual hand-written PyTorch script.
#   jaxtrain --config configs/novel.yaml --data novel.txt
# From that script's own inputs, a matrix padded with 0 and its tokenizer:
#   jaxtrain --config configs/novel.yaml --data rows.pt tokenizer.path=tokenizer.json
run_dir: runs/novel
data:
  tasks:
    novel: {path: novel.txt}
  batch_size: 4
  seq_len: null # 512 for text, or a matrix's own width. Up to model.max_len.
tokenizer: {kind: bpe, vocab_size: 8000}
model:
  d_model: 128
  num_heads: 4
  num_layers: 4
  d_ff: 512
  dropout: 0.1
  max_len: 4096
  positions: learned
  norm: layernorm
  activation: gelu
  bias: true
  tie_embeddings: false
optimizer:
  name: adamw
  lr: 5e-5
  betas: [0.9, 0.999]
  weight_decay: 0.01
  decay_on: all
  clip_norm: 0.5
  schedule: cosine
  warmup_steps: 0
  min_lr_ratio: 0
train: {epochs: 1240}
# Each epoch's checkpoint is kept, at about 35 MB. Set keep_every to `50 epochs` or 0 for fewer.
checkpoint: {every: 1 epoch, keep_last: 1, keep_best: 1, keep_every: 1 epoch}
