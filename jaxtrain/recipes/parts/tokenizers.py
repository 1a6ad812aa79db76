"""Which tokenizer a run uses: its own, that of `model.pretrained`, a named one, or a new one."""

from collections.abc import Callable

from jaxtrain.config.changes import refusal
from jaxtrain.config.schema import Config
from jaxtrain.data.tokenizer.new_tokens import with_new_tokens
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes.origins import has_own_weights, pretrained_source
from jaxtrain.storage.paths import as_path


def choose_tokenizer(config: Config, train: Callable[[], Tokenizer | None]) -> Tokenizer | None:
    """The one that the run's first weights need, or else `tokenizer.path`, or else `train()`.

    It has the tokens of `tokenizer.add`.
    """
    tokenizer = _chosen(config, train)
    if tokenizer is None and config.tokenizer.add:
        raise ConfigError("tokenizer.add needs a tokenizer to add to. Set tokenizer.path.")
    return tokenizer and with_new_tokens(tokenizer, config.tokenizer.add)


def _chosen(config: Config, train: Callable[[], Tokenizer | None]) -> Tokenizer | None:
    path = config.tokenizer.path
    named: Tokenizer | None
    if has_own_weights(config) and (own := tokenizer_in(config.run_dir)):
        # A run keeps its own copy, so the named file need not outlive the first start.
        if path and config.purpose == "train" and as_path(path).exists():
            named = with_new_tokens(Tokenizer.from_file(path), config.tokenizer.add)
            if named.to_json() != own.to_json():
                raise refusal(config.run_dir, ["tokenizer.path: it is not the run's tokenizer"])
        return own
    named = Tokenizer.from_file(path) if path else None
    if (pretrained := pretrained_source(config)) is None:
        return named or train()
    source, theirs = config.model.pretrained, tokenizer_in(pretrained.folder)
    if theirs and named and named.to_json() != theirs.to_json():
        raise ConfigError(
            f"tokenizer.path is not the tokenizer that {source} was trained with. Leave it out: "
            "model.pretrained brings its own."
        )
    if not (theirs or named or pretrained.is_run):
        raise ConfigError(f"model.pretrained ({source}) has no tokenizer.json. Set tokenizer.path.")
    if theirs and theirs.piecewise:  # A new run does not inherit `piecewise` encoding.
        return Tokenizer(theirs.to_json(), theirs.settings)
    return theirs or named or train()
