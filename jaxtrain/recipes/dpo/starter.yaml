# Preference tuning (DPO). docs/guides/preferences.md in jaxtrain's source is the guide.
#
#   jaxtrain inspect --config FILE    shows a pair as it is scored, and counts those left out
#   jaxtrain --config FILE            trains; the same command continues a stopped run

recipe: dpo
dpo:
  beta: 0.1                         # a higher value keeps the model closer to where it began

data:
  tasks:                            # --data PATH replaces these with one
    sums:
      path: builtin:sum-pairs       # put your own records here, with prompt, chosen and rejected
      # fields: {prompt: question, chosen: good, rejected: bad}
  val_fraction: 0.1                 # held out, unless a task has a val_path
  batch_size: 8                     # pairs a step, over all devices

# As it stands, a small new model learns, so that nothing is downloaded. DPO is meant for a trained
# one: name it, or a run of yours, in the place of these two sections.
tokenizer: {kind: byte}
model: {d_model: 64, num_heads: 2, num_layers: 2}
# model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8, alpha: 16}}

train:
  steps: 300                        # in all, so raising it extends the run; or give epochs
  log_every: 20
  eval_every: 100

checkpoint:
  every: 100

samples:
  every: 0                          # N shows answers to held-out prompts every N steps
