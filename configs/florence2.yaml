# LoRA on Florence-2, for boxes, captions and reading at once. Its published weights are untried.
#   jaxtrain --config configs/florence2.yaml --data roboflow-export/
recipe: vlm
run_dir: runs/florence2
model:
  pretrained: florence-community/Florence-2-base
  lora: {rank: 8, alpha: 16}
data:
  tasks:
    pictures: {path: pictures.jsonl}
  batch_size: 8 # It is split into microbatches that fit.
  strategy: balanced # Each task tag gets an equal share of every batch.
optimizer: {lr: 2e-4}
train: {steps: 1000, log_every: 10, eval_every: 250, exact_match: 0, max_answers: 200}
checkpoint: {every: 250}
samples: {every: 250, max_new_tokens: 512}
