"""Adds a z-loss: jaxtrain --config configs/finetune_lora.yaml recipe=examples.z_loss:make"""

import dataclasses

import jax

import jaxtrain


def make(config, weight=1e-4):
    def loss_fn(model, batch, key):
        mask, packing = batch["mask"], {k: batch.get(k) for k in ("segment_ids", "positions")}
        logits = model(batch["inputs"], key=key, **packing).astype("float32")
        log_z = jax.nn.logsumexp(logits, -1)
        right = jax.numpy.take_along_axis(logits, (batch["targets"] * mask)[..., None], -1)[..., 0]
        return jaxtrain.Loss(((log_z - right + weight * log_z**2) * mask).sum(1), mask.sum(1))

    return dataclasses.replace(jaxtrain.lm_recipe(config), loss_fn=loss_fn)
