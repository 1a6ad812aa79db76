"""`jaxtrain eval --harness`."""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import sys

from jaxtrain.cli import settings
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError, one_line


def run(arguments: argparse.Namespace, config: Config) -> None:
    """Prints the figures of lm-evaluation-harness for the config's model. JAX has been started."""
    names = list(dict.fromkeys(name.strip() for name in arguments.harness.split(",")))
    if not all(names):
        raise ConfigError("--harness has an empty name. Give tasks as in hellaswag,mine.yaml.")
    for flag, least in (("shots", 0), ("limit", 1)):
        if (given := getattr(arguments, flag)) is not None and given < least:
            raise ConfigError(f"--{flag} is {given}, but it must be {least} or more.")
    if importlib.util.find_spec("lm_eval") is None:
        raise ConfigError("--harness needs lm-eval. Run: pip install 'jaxtrain[harness]'")
    os.environ["DISABLE_MULTIPROC"] = "1"  # Its bootstrap would fork, which JAX does not survive.
    import jax

    with contextlib.redirect_stdout(sys.stderr):  # The harness and its tasks print as they go.
        from jaxtrain.tools.harness.scores import harness_scores

        figures = harness_scores(
            config,
            settings.checkpoint_of(arguments),
            names,
            shots=arguments.shots,
            limit=arguments.limit,
            chat=arguments.chat,
            trust_code=arguments.trust_code,
        )
    if jax.process_index() != 0:
        return
    if arguments.json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in figures.items()}))
    else:
        for key, value in figures.items():
            print(one_line(f"{key}  {value if isinstance(value, int) else f'{value:.6g}'}"))
