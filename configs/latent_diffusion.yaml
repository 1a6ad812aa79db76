# Latent diffusion on captioned pictures, with pip install "jaxtrain[encoders]":
#   jaxtrain --config configs/latent_diffusion.yaml --data pictures/ \
#       diffusion.autoencoder=NAME diffusion.text_encoder=NAME
#   jaxtrain generate runs/latent_diffusion --prompt "a red kite" --out drawn
# Or on `latents` and `text_embeddings` that you have computed:
#   jaxtrain --config configs/latent_diffusion.yaml --data latents.npz
#   jaxtrain generate runs/latent_diffusion --embeddings prompts.npy --out drawn
recipe: diffusion
run_dir: runs/latent_diffusion
data:
  tasks:
    # --data replaces this whole task. Its keys are then set as data.tasks.NAME.latent_scale=...
    latents:
      path: latents.npz
      layout: auto # Or channels_first, channels_last.
      latent_scale: 1 # 0.18215 for unscaled latents of Stable Diffusion's autoencoder.
      unconditional: null # A file with the embedding of the empty prompt.
  batch_size: 32
model: {d_model: 128, num_heads: 4, num_layers: 4} # DiT-B is 768 wide, with 12 heads and 12 layers.
diffusion: {prediction: flow, caption_dropout: 0.1}
train: {steps: 2000, ema_decay: 0.9999}
samples:
  every: 500
  count: 4
  guidance_scale: 7.5
  decoder: null # For ready-made latents: module:function, from latents to images.
  encoder: null # The same, from prompts to embeddings.
