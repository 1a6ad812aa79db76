# LoRA adapters on a vision-language model, which is downloaded from the Hugging Face hub.
#   jaxtrain --config configs/vision_language.yaml --data train.jsonl
#   jaxtrain generate runs/vlm --image page.png --prompt "<OCR>"
recipe: vlm
run_dir: runs/vlm
model:
  pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 8, alpha: 16}
vlm: {max_tiles: 1} # 512 x 512 pixels. The model's own processor takes up to 17 such tiles.
data:
  tasks:
    pictures: {path: train.jsonl}
  val_fraction: 0.05
  batch_size: 4
  seq_len: 512
  truncate: false # Rows grow if a record needs it.
optimizer: {lr: 1e-3, schedule: linear}
train: {steps: 300, log_every: 10, eval_every: 100, exact_match: 16}
checkpoint: {every: 100}
samples: {every: 100, max_new_tokens: 40}
