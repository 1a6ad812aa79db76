# Llama 2 7B's shape for a pod of 64 devices or more, with 4 million tokens a step.
#   jaxtrain inspect --config configs/llama_7b.yaml --data tokens.bin --card h100 --devices 64
# run_dir must be on a file system that every host sees.
run_dir: runs/llama_7b
data:
  tasks:
    web: {path: tokens.bin}
  val_fraction: 0.0001
  batch_size: 1024
  seq_len: 4096
tokenizer: {kind: bpe, vocab_size: 32000}
model:
  d_model: 4096
  num_heads: 32
  num_layers: 32
  d_ff: 11008
  vocab_size: 32000
  tie_embeddings: false
  remat: true
  scan_layers: true
optimizer: {lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.1, warmup_steps: 2000}
train: {steps: 250000, precision: bfloat16, log_every: 10, eval_every: 1000}
checkpoint: {every: 1000, every_minutes: 30}
samples: {every: 0}
mesh: {data: -1, fsdp: 64, tensor: 1}
