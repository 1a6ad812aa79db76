"""A functional JAX/Flax training library.

Each name loads on first use, so importing the package touches no device and no JAX setting.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "core.state": ["TrainState"],
    "core.loss": ["Loss"],
    "core.step": ["train_step", "compute_gradients", "apply_gradients", "eval_step", "Gradients"],
    "core.compile": ["make_train_step", "make_eval_step"],
    "core.optimizers": ["optimizer"],
    "core.sharding": ["make_mesh", "shard_state", "create_sharded"],
    "data.loading.loader": ["TaskLoader"],
    "data.loading.samplers": ["BalancedSampler", "RoundRobinSampler", "RandomSampler"],
    "data.loading.sources": ["ConcatSource", "split_by_field", "split_by_indices"],
    "data.images.jsonl_source": ["JSONLSource"],
    "models.diffusion": ["diffusion_loss", "guided_sample"],
    "models.noise_schedules": [
        "flow_schedule",
        "cosine_schedule",
        "linear_schedule",
        "scaled_linear_schedule",
    ],
    "training.trainer": ["Trainer"],
    "training.startup": ["init_distributed"],
    "training.callbacks.callback": ["Callback", "Logger"],
    "training.callbacks.handler": ["CallbackHandler"],
    "training.callbacks.defaults": ["default_callbacks"],
    "training.callbacks.monitor": ["EarlyStopping"],
    "training.callbacks.model_checkpoint": ["ModelCheckpoint"],
    "training.callbacks.jsonl": ["JSONLLogger"],
    "training.callbacks.tensorboard": ["TensorBoardLogger"],
    "training.callbacks.progress_bar": ["ProgressBar"],
    "training.callbacks.samples": ["SampleGenerator"],
    "training.callbacks.sample_grid": ["CaptionedSample"],
    "training.callbacks.functions": ["on"],
    "training.callbacks.learning_rate": ["LearningRateScheduler", "ReduceLROnPlateau"],
    "training.callbacks.diagnostics": [
        "GradientMonitor",
        "MemoryMonitor",
        "ThroughputMonitor",
        "Profiler",
    ],
    "recipes.recipe": ["Recipe"],
    "recipes.loading": ["load"],
    "errors": [
        "JaxtrainError",
        "ConfigError",
        "DataError",
        "CheckpointError",
        "NonFiniteError",
        "Interrupted",
    ],
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxtrain.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
