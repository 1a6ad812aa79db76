"""`jaxtrain chat`."""

import argparse
import sys
from collections.abc import Iterator

from jaxtrain.cli import runtime, settings
from jaxtrain.cli.console import show
from jaxtrain.errors import ConfigError


def run(arguments: argparse.Namespace) -> None:
    """Answers each line of standard input, with the turns so far as context."""
    config = settings.sampling_config(arguments)
    runtime.set_matmul_precision(config)
    runtime.start_jax()
    import jax

    from jaxtrain.recipes.building import make_recipe
    from jaxtrain.recipes.loading import open_model
    from jaxtrain.recipes.recipe import require

    config, recipe = make_recipe(config)
    answer = require(config, recipe, "sample_fn.chat", "chat")
    model = open_model(config, recipe, settings.checkpoint_of(arguments))
    history = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    for number, line in enumerate(_turns()):
        history.append({"role": "user", "content": line})
        pieces = []
        for piece in answer(
            model, history, jax.random.fold_in(jax.random.key(arguments.seed), number)
        ):
            pieces.append(piece)
            show(piece)
        show("\n")
        history.append({"role": "assistant", "content": "".join(pieces)})


def _turns() -> Iterator[str]:
    """The lines that are not blank. The cue goes to standard error, to keep the output clean."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise ConfigError(f"Standard input is not {error.encoding} text. Convert it.") from None
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n").removeprefix("\ufeff")
