"""SmolVLM2: Idefics3 under another name. Its videos are not read."""

import dataclasses

from jaxtrain.pretrained import idefics3

FAMILY = dataclasses.replace(idefics3.FAMILY, model_type="smolvlm")
