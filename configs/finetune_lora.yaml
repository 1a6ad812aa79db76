# LoRA adapters on a pretrained model, which is downloaded from the Hugging Face hub.
#   jaxtrain --config configs/finetune_lora.yaml --data chats.jsonl
#   jaxtrain export runs/finetune_lora --out my-model
run_dir: runs/finetune_lora
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
data:
  tasks:
    chats: {path: chats.jsonl}
  val_fraction: 0.05
  batch_size: 4
  seq_len: 256
  truncate: false # Rows grow if a record needs it.
optimizer: {lr: 1e-3, weight_decay: 0, schedule: linear}
train: {steps: 300, log_every: 10, eval_every: 100}
checkpoint: {every: 100}
samples: {every: 100, temperature: 0, max_new_tokens: 40}
