"""The encoder's output for tiles. That of a frozen encoder is computed once, and then cached."""

from typing import Any

import numpy as np

from jaxtrain import Callback, Config, FrozenEncoder, TrainState, compute_dtype


def tile_encoder(config: Config, model: Any, *, cached: bool) -> FrozenEncoder:
    """The model's encoder as it is now, in the config's precision."""
    return FrozenEncoder(model.encoder, compute_dtype(config), method="portably", cached=cached)


def features_of(encoder: FrozenEncoder, tiles: np.ndarray, tile_count: np.ndarray) -> np.ndarray:
    """`[rows, count, patches, width]`, of the first `tile_count[row]` of each row's `tiles`."""
    is_real = np.arange(tiles.shape[1]) < tile_count[:, None]
    real = encoder(tiles[is_real])
    features = np.zeros((*is_real.shape, *real.shape[1:]), real.dtype)
    features[is_real] = real
    return features


class CachedFeatures(Callback):
    """Its `batch_fn` gives the step `features` for `tiles`, if nothing in the encoder trains."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._encoder: FrozenEncoder | None = None

    def on_after_trainer_initialized(self, trainer: Any) -> None:
        self._encoder = None

    def on_load_model(self, trainer: Any) -> None:
        self._encoder = None

    def batch_fn(self, state: TrainState, batch: dict[str, Any]) -> dict[str, Any]:
        if "encoder" in state.params:
            return batch
        self._encoder = self._encoder or tile_encoder(self._config, state.model, cached=True)
        return _with_features(
            batch, features_of(self._encoder, batch["tiles"], batch["tile_count"])
        )

    def batch_shapes_fn(self, state: TrainState, batch: dict[str, Any]) -> dict[str, Any]:
        if "encoder" in state.params:
            return batch
        shape = *batch["tiles"].shape[:2], *state.model.encoder.shape.features
        zero = np.zeros((), compute_dtype(self._config) or np.float32)
        return _with_features(batch, np.broadcast_to(zero, shape))


def _with_features(batch: dict[str, Any], features: np.ndarray) -> dict[str, Any]:
    return {name: x for name, x in batch.items() if name != "tiles"} | {"features": features}
