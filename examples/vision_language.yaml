# Two questions about drawn pictures, with no download. Run it from the repository's root.
recipe: examples.vision_language:make_recipe
recipe_args: {folder: runs/vision_language_data}
run_dir: runs/vision_language
data: {batch_size: 16}
optimizer: {lr: 1e-2, weight_decay: 0.01}
train: {steps: 200, eval_every: 100}
checkpoint: {every: 200}
samples: {every: 200}
