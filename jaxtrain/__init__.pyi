# The public API. `__init__.py` reads this list, so type checkers and Python see the same names.

from .config.schema import Config as Config
from .core.compile import make_eval_step as make_eval_step
from .core.compile import make_train_step as make_train_step
from .core.loss import Loss as Loss
from .core.optimizers import optimizer as optimizer
from .core.sharding import create_sharded as create_sharded
from .core.sharding import make_mesh as make_mesh
from .core.sharding import shard_state as shard_state
from .core.state import TrainState as TrainState
from .core.step import Gradients as Gradients
from .core.step import apply_gradients as apply_gradients
from .core.step import compute_gradients as compute_gradients
from .core.step import eval_step as eval_step
from .core.step import train_step as train_step
from .data.loader.loader import TaskLoader as TaskLoader
from .data.loader.samplers import BalancedSampler as BalancedSampler
from .data.loader.samplers import RandomSampler as RandomSampler
from .data.loader.samplers import RoundRobinSampler as RoundRobinSampler
from .data.loader.sources import ConcatSource as ConcatSource
from .data.loader.sources import split_by_field as split_by_field
from .data.loader.sources import split_by_indices as split_by_indices
from .data.records.jsonl_source import JSONLSource as JSONLSource
from .data.tokenizer.tokenizer import Tokenizer as Tokenizer
from .errors import CheckpointError as CheckpointError
from .errors import ConfigError as ConfigError
from .errors import DataError as DataError
from .errors import Interrupted as Interrupted
from .errors import JaxtrainError as JaxtrainError
from .errors import NonFiniteError as NonFiniteError
from .models.diffusion.objective import diffusion_loss as diffusion_loss
from .models.diffusion.objective import guided_sample as guided_sample
from .models.diffusion.schedules import cosine_noise_schedule as cosine_noise_schedule
from .models.diffusion.schedules import flow_noise_schedule as flow_noise_schedule
from .models.diffusion.schedules import linear_noise_schedule as linear_noise_schedule
from .models.diffusion.schedules import (
    scaled_linear_noise_schedule as scaled_linear_noise_schedule,
)
from .models.lm.generate import generate as generate
from .models.lm.loss import language_model_loss as language_model_loss
from .models.lm.transformer import Transformer as Transformer
from .models.lora import add_lora as add_lora
from .models.pretrained.torch_weights import load_torch as load_torch
from .models.transformer_config import TransformerConfig as TransformerConfig
from .recipes.diffusion.recipe import diffusion_recipe as diffusion_recipe
from .recipes.dpo.recipe import dpo_recipe as dpo_recipe
from .recipes.lm.recipe import lm_recipe as lm_recipe
from .recipes.loading import load as load
from .recipes.recipe import Recipe as Recipe
from .recipes.vlm.recipe import vlm_recipe as vlm_recipe
from .training.callbacks.callback import Callback as Callback
from .training.callbacks.callback import Logger as Logger
from .training.callbacks.defaults import default_callbacks as default_callbacks
from .training.callbacks.diagnostics import GradientMonitor as GradientMonitor
from .training.callbacks.diagnostics import MemoryMonitor as MemoryMonitor
from .training.callbacks.diagnostics import Profiler as Profiler
from .training.callbacks.diagnostics import ThroughputMonitor as ThroughputMonitor
from .training.callbacks.functions import on as on
from .training.callbacks.handler import CallbackHandler as CallbackHandler
from .training.callbacks.learning_rate import LearningRateScheduler as LearningRateScheduler
from .training.callbacks.learning_rate import ReduceLROnPlateau as ReduceLROnPlateau
from .training.callbacks.model_checkpoint import ModelCheckpoint as ModelCheckpoint
from .training.callbacks.monitor import EarlyStopping as EarlyStopping
from .training.callbacks.sample_grid import CaptionedSample as CaptionedSample
from .training.callbacks.samples import SampleGenerator as SampleGenerator
from .training.distributed import init_distributed as init_distributed
from .training.loggers.jsonl import JSONLLogger as JSONLLogger
from .training.loggers.progress_bar import ProgressBar as ProgressBar
from .training.loggers.tensorboard import TensorBoardLogger as TensorBoardLogger
from .training.trackers.logger import TrackerLogger as TrackerLogger
from .training.trainer import Trainer as Trainer

__version__: str
