# Preference tuning of a pretrained model, which is downloaded from the Hugging Face hub.
#   jaxtrain --config configs/dpo.yaml --data pairs.jsonl
#   jaxtrain --config configs/dpo.yaml --data pairs.jsonl model.pretrained=runs/finetune_lora
recipe: dpo
run_dir: runs/dpo
dpo: {beta: 0.1}
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
data:
  tasks:
    pairs: {path: pairs.jsonl}
  val_fraction: 0.05
  batch_size: 4
  seq_len: 256
  truncate: false # Rows grow if a record needs it.
optimizer: {lr: 2e-4, schedule: linear}
train: {steps: 300, log_every: 10, eval_every: 100}
checkpoint: {every: 100}
samples: {every: 100, temperature: 0, max_new_tokens: 40}
