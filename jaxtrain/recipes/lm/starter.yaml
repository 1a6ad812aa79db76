# A small language model. Every key is optional; see docs/reference/config.md in jaxtrain's source.
#
#   jaxtrain inspect --config FILE              shows the data and the model, and trains nothing
#   jaxtrain --config FILE                      trains; the same command continues a stopped run
#   jaxtrain --config FILE optimizer.lr=1e-3    overrides a key

recipe: lm                          # lm, diffusion, dpo, grpo, vlm, or module:function for your own
# run_dir: runs/first               # checkpoints, metrics and samples; by default runs/NAME
seed: 0

data:
  tasks:                            # --data PATH replaces these with one
    text:
      path: builtin:python-manual   # put your own file, folder or glob here: text, JSONL, CSV, ...
    # questions:                    # a second task, mixed into every batch
    #   path: qa.jsonl
    #   fields: {prompt: question, completion: answer}
    #   weight: 0.5                 # half as many rows as the task above
  val_fraction: 0.1                 # held out, unless a task has a val_path
  batch_size: 16                    # rows a step, over all devices
  seq_len: 128                      # tokens a row
  truncate: false                   # rows grow if a record needs it; true cuts the record

tokenizer:
  kind: bpe                         # bpe, char or byte; it is trained on your data
  vocab_size: 2048

model:
  d_model: 128
  num_heads: 4
  num_layers: 4
  dropout: 0.0
  # To fine-tune, delete the sizes above, the tokenizer section and optimizer.lr, and set:
  # pretrained: HuggingFaceTB/SmolLM2-135M
  # lora: {rank: 8, alpha: 16}

optimizer:
  name: adamw                       # adamw, sgd or muon; muon with lr 6e-3 often learns sooner
  lr: 2e-3                          # the peak rate
  schedule: cosine                  # cosine, linear, constant or wsd

train:
  steps: 1000                       # in all, so raising it extends the run; or give epochs
  log_every: 50
  eval_every: 250                   # a number of steps, "N epochs", or 0 for the last step only

checkpoint:
  every: 250
  keep_last: 2
  keep_best: 1                      # by val/loss

# early_stopping: {patience: 3}     # ends the run after 3 evaluations that are no better

samples:
  every: 500
  # prompts: [Once upon a time]     # by default they come from the validation data
