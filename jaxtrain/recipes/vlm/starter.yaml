# A vision-language fine-tune. docs/guides/vision-language.md in jaxtrain's source is the guide.
#
#   jaxtrain inspect --config FILE    checks every picture, and shows a record as it is scored
#   jaxtrain --config FILE            trains; the same command continues a stopped run

recipe: vlm
model:
  pretrained: HuggingFaceTB/SmolVLM-256M-Instruct    # downloaded once: 513 MB
  lora: {rank: 8, alpha: 16}        # null trains every weight behind the encoder

vlm:
  max_tiles: 1                      # a picture's; 5, 10 or 17 show more detail, and cost as much more
  train_encoder: false

# tokenizer: {add: ["<OCR>", "<loc_{0..999}>"]}

data:
  tasks:                            # --data PATH replaces these with one
    shapes:
      path: builtin:shapes          # put your own here: records of image, prefix and suffix
      # image_root: pictures        # by default, names are relative to the file of records
  val_fraction: 0.05                # held out, unless a task has a val_path
  batch_size: 4

train:
  steps: 100                        # in all, so raising it extends the run; or give epochs
  log_every: 10
  eval_every: 50
  exact_match: 16                   # held-out answers of each task that are written and compared

checkpoint:
  every: 50

samples:
  every: 50                         # pictures with their questions and answers, in TensorBoard
