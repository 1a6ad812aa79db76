"""`jaxtrain eval --harness`."""

import argparse
import contextlib
import importlib.util
import os
import sys

from jaxtrain.cli import settings
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError


def figures(arguments: argparse.Namespace, config: Config) -> dict[str, float]:
    """The figures of lm-evaluation-harness for the config's model. JAX has been started."""
    names = list(dict.fromkeys(name.strip() for name in arguments.harness.split(",")))
    if not all(names):
        raise ConfigError("--harness has an empty name. Give tasks as in hellaswag,mine.yaml.")
    if (arguments.shots or 0) < 0:
        raise ConfigError(f"--shots is {arguments.shots}, but it must be 0 or more.")
    if importlib.util.find_spec("lm_eval") is None:
        raise ConfigError("--harness needs lm-eval. Run: pip install 'jaxtrain[harness]'")
    os.environ["DISABLE_MULTIPROC"] = "1"  # Its bootstrap would fork, which JAX does not survive.
    with contextlib.redirect_stdout(sys.stderr):  # The harness and its tasks print as they go.
        from jaxtrain.tools.harness.scores import harness_scores

        return harness_scores(
            config,
            settings.checkpoint_of(arguments),
            names,
            shots=arguments.shots,
            limit=arguments.limit,
            chat=arguments.chat,
            trust_code=arguments.trust_code,
        )
