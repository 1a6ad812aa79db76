# The public API. `__init__.py` reads this list, so type checkers and Python see the same names.

from jaxtrain.config.schema import Config as Config
from jaxtrain.core.compile import make_eval_step as make_eval_step
from jaxtrain.core.compile import make_train_step as make_train_step
from jaxtrain.core.loss import Loss as Loss
from jaxtrain.core.optimizers import optimizer as optimizer
from jaxtrain.core.sharding import create_sharded as create_sharded
from jaxtrain.core.sharding import make_mesh as make_mesh
from jaxtrain.core.sharding import shard_state as shard_state
from jaxtrain.core.state import TrainState as TrainState
from jaxtrain.core.step import Gradients as Gradients
from jaxtrain.core.step import apply_gradients as apply_gradients
from jaxtrain.core.step import compute_gradients as compute_gradients
from jaxtrain.core.step import eval_step as eval_step
from jaxtrain.core.step import train_step as train_step
from jaxtrain.data.loader.loader import TaskLoader as TaskLoader
from jaxtrain.data.loader.samplers import BalancedSampler as BalancedSampler
from jaxtrain.data.loader.samplers import RandomSampler as RandomSampler
from jaxtrain.data.loader.samplers import RoundRobinSampler as RoundRobinSampler
from jaxtrain.data.loader.sources import ConcatSource as ConcatSource
from jaxtrain.data.loader.sources import split_by_field as split_by_field
from jaxtrain.data.loader.sources import split_by_indices as split_by_indices
from jaxtrain.data.records.jsonl_source import JSONLSource as JSONLSource
from jaxtrain.errors import CheckpointError as CheckpointError
from jaxtrain.errors import ConfigError as ConfigError
from jaxtrain.errors import DataError as DataError
from jaxtrain.errors import Interrupted as Interrupted
from jaxtrain.errors import JaxtrainError as JaxtrainError
from jaxtrain.errors import NonFiniteError as NonFiniteError
from jaxtrain.models.diffusion.objective import diffusion_loss as diffusion_loss
from jaxtrain.models.diffusion.objective import guided_sample as guided_sample
from jaxtrain.models.diffusion.schedules import cosine_noise_schedule as cosine_noise_schedule
from jaxtrain.models.diffusion.schedules import flow_noise_schedule as flow_noise_schedule
from jaxtrain.models.diffusion.schedules import linear_noise_schedule as linear_noise_schedule
from jaxtrain.models.diffusion.schedules import (
    scaled_linear_noise_schedule as scaled_linear_noise_schedule,
)
from jaxtrain.recipes.loading import load as load
from jaxtrain.recipes.recipe import Recipe as Recipe
from jaxtrain.training.callbacks.callback import Callback as Callback
from jaxtrain.training.callbacks.callback import Logger as Logger
from jaxtrain.training.callbacks.defaults import default_callbacks as default_callbacks
from jaxtrain.training.callbacks.diagnostics import GradientMonitor as GradientMonitor
from jaxtrain.training.callbacks.diagnostics import MemoryMonitor as MemoryMonitor
from jaxtrain.training.callbacks.diagnostics import Profiler as Profiler
from jaxtrain.training.callbacks.diagnostics import ThroughputMonitor as ThroughputMonitor
from jaxtrain.training.callbacks.functions import on as on
from jaxtrain.training.callbacks.handler import CallbackHandler as CallbackHandler
from jaxtrain.training.callbacks.learning_rate import LearningRateScheduler as LearningRateScheduler
from jaxtrain.training.callbacks.learning_rate import ReduceLROnPlateau as ReduceLROnPlateau
from jaxtrain.training.callbacks.model_checkpoint import ModelCheckpoint as ModelCheckpoint
from jaxtrain.training.callbacks.monitor import EarlyStopping as EarlyStopping
from jaxtrain.training.callbacks.sample_grid import CaptionedSample as CaptionedSample
from jaxtrain.training.callbacks.samples import SampleGenerator as SampleGenerator
from jaxtrain.training.distributed import init_distributed as init_distributed
from jaxtrain.training.loggers.jsonl import JSONLLogger as JSONLLogger
from jaxtrain.training.loggers.progress_bar import ProgressBar as ProgressBar
from jaxtrain.training.loggers.tensorboard import TensorBoardLogger as TensorBoardLogger
from jaxtrain.training.trainer import Trainer as Trainer

__version__: str
