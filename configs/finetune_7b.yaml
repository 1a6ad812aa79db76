# LoRA adapters on a 7B Llama, for one card of 24 GB. It has not run on one: see docs/results.md.
#   jaxtrain --config configs/finetune_7b.yaml --data chats.jsonl
# The model is gated: set HF_TOKEN, or give another with model.pretrained=NAME.
run_dir: runs/finetune_7b
model:
  pretrained: meta-llama/Llama-2-7b-hf
  lora: {rank: 8, alpha: 16}
  frozen_dtype: bfloat16
  remat: true
data:
  tasks:
    chats: {path: chats.jsonl}
  val_fraction: 0.05
  batch_size: 1 # A larger one is split into microbatches that fit.
  seq_len: 2048
  truncate: false # Rows grow if a record needs it.
optimizer: {lr: 2e-4, weight_decay: 0, schedule: linear}
train: {steps: 1000, precision: bfloat16, log_every: 10, eval_every: 250}
checkpoint: {every: 250}
samples: {every: 0}
