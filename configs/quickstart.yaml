# A small model of the Python manual's text, which ships with Python. About a minute on 2 cores.
run_dir: runs/quickstart
data:
  tasks:
    manual: {path: "builtin:python-manual"}
  batch_size: 16
  seq_len: 64
tokenizer: {kind: bpe, vocab_size: 1024}
model: {d_model: 128, num_heads: 4, num_layers: 2, qk_norm: true}
optimizer: {name: muon, lr: 6e-3, momentum: 0.9, schedule: wsd, decay_fraction: 0.7}
train: {steps: 500, log_every: 100}
samples: {every: 500, count: 1, prompts: ["A class definition"], max_new_tokens: 60}
