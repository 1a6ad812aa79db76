# A small text-to-image model. docs/guides/diffusion.md in jaxtrain's source is the guide.
#
#   jaxtrain inspect --config FILE    shows the data and the model, and trains nothing
#   jaxtrain --config FILE            trains; the same command continues a stopped run

recipe: diffusion

data:
  tasks:                            # --data PATH replaces these with one
    shapes:
      path: builtin:shapes          # put your own folder of captioned pictures here
  image_size: 32                    # pictures are scaled and cropped to this side
  batch_size: 32                    # pictures a step, over all devices

# For latent diffusion, pip install "jaxtrain[encoders]", and name hub models or folders.
# Without data.image_size, pictures get the autoencoder's own size.
# diffusion: {autoencoder: NAME, text_encoder: google-t5/t5-small}

model:
  d_model: 128
  num_heads: 4
  num_layers: 4

train:
  steps: 1000                       # in all, so raising it extends the run; or give epochs

samples:
  every: 500
  # prompts: [a red circle]         # by default they come from the validation data
