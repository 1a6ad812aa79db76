# One small model learns running text and two tasks of records, all built in: no download.
# `jaxtrain inspect --config configs/multitask.yaml` shows the data and the mixture.
run_dir: runs/multitask
data:
  tasks:
    manual: {path: "builtin:python-manual"}
    digits: {path: "builtin:digits", weight: {0: 2, 300: 1}}  # "Spell 407" -> "four zero seven"
    sums: {path: "builtin:sums", weight: {0: 1, 300: 2}}      # "12 + 29" -> "41"
  val_fraction: 0.05
  batch_size: 16
  seq_len: 64
  truncate: false # Rows grow if a record needs it.
tokenizer: {kind: char}
model: {d_model: 96, num_heads: 4, num_layers: 2}
optimizer: {lr: 4e-3}
train: {steps: 600, log_every: 100, eval_every: 300, exact_match: 48}
checkpoint: {every: 300}
samples: {every: 600, prompts: ["Spell 2718", "17 + 25"], temperature: 0, max_new_tokens: 30}
