# Text-to-image diffusion in pixels. Alone, it learns coloured shapes that it draws itself.
#   jaxtrain --config configs/diffusion.yaml [--data pictures/]
#   jaxtrain generate runs/diffusion --prompt "a red circle" --num-samples 4 --out drawn
recipe: diffusion
run_dir: runs/diffusion
data:
  tasks:
    shapes: {path: "builtin:shapes"}
  image_size: 16
  batch_size: 32
model: {d_model: 96, num_heads: 3, num_layers: 3}
optimizer: {name: muon, lr: 5e-3}
train: {steps: 1200}
samples: {every: 400, count: 12, guidance_scale: 2}
