# GPT-2's smallest shape on one GPU, with half a million tokens a step: 10 billion in all.
#   jaxtrain --config configs/gpt2_124m.yaml --data corpus/ tokenizer.path=gpt2/tokenizer.json
# Without tokenizer.path, one is trained on the corpus. The microbatches are fitted to the card.
run_dir: runs/gpt2_124m
data:
  tasks:
    web: {path: corpus}
  val_fraction: 0.0005
  batch_size: 512
  seq_len: 1024
tokenizer: {kind: bpe, vocab_size: 50257}
model:
  d_model: 768
  num_heads: 12
  num_layers: 12
  d_ff: 3072
  vocab_size: 50304 # The next multiple of 128, which suits matrix units.
  positions: learned
  norm: layernorm
  activation: gelu_tanh
  bias: true
  tie_embeddings: true
optimizer: {lr: 6e-4, betas: [0.9, 0.95], weight_decay: 0.1, warmup_steps: 700}
train: {steps: 19000, log_every: 10, eval_every: 500}
checkpoint: {every: 1000}
samples: {every: 1000}
