# Learning from a reward (GRPO). docs/guides/rewards.md in jaxtrain's source is the guide.
#
#   jaxtrain inspect --config FILE    shows a prompt as the model reads it
#   jaxtrain --config FILE            trains; the same command continues a stopped run

recipe: grpo
grpo:
  rewards: [exact_match]            # built-in scores, or your own functions, such as mine:correct
  group_size: 8                     # answers to each prompt
  max_new_tokens: 4                 # every answer takes this much room, so keep it tight

data:
  tasks:                            # --data PATH replaces these with one
    sums:
      path: builtin:sums            # put your own prompts here; their other fields reach the rewards
  val_fraction: 0.1                 # held out, unless a task has a val_path
  batch_size: 8                     # prompts a step, over all devices

# As it stands, a small new model answers, so that nothing is downloaded, and is seldom right. GRPO
# is meant for a trained one: name it, or a run of yours, in the place of these two sections.
tokenizer: {kind: char}
model: {d_model: 64, num_heads: 2, num_layers: 2}
# model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8, alpha: 16}}

train:
  steps: 300                        # in all, so raising it extends the run; or give epochs
  log_every: 20
  eval_every: 100

checkpoint:
  every: 100

samples:
  every: 100                        # shows the best and the worst answer to held-out prompts
