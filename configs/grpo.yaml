# GRPO on SmolLM2 with LoRA. As it stands, it rewards the right sum of two numbers.
#   jaxtrain --config configs/grpo.yaml --data questions.jsonl "grpo.rewards=[mine:correct]"
recipe: grpo
run_dir: runs/grpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
grpo: {rewards: [final_number], group_size: 8, beta: 0, max_new_tokens: 256}
data:
  tasks:
    sums: {path: "builtin:sums"}
  val_fraction: 0.05
  batch_size: 4 # Prompts.
optimizer: {lr: 3e-4, schedule: constant}
train: {steps: 200, log_every: 5, eval_every: 20}
checkpoint: {every: 20}
samples: {every: 20}
