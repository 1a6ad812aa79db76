"""The config of learning from a reward. Imports no JAX."""

from jaxtrain import Config, ConfigError, with_model_defaults


def configure(config: Config) -> Config:
    """Raises a ConfigError for what is wrong whatever the data holds."""
    has_rate = "lr" in config.optimizer.given()
    config = config.with_defaults(
        data={"pack": False},
        model={"dropout": 0},
        samples={"max_new_tokens": config.grpo.max_new_tokens},
    )
    config = with_model_defaults(config)
    if config.purpose == "load":
        return config
    if config.model.dropout or (config.model.lora and config.model.lora.dropout):
        raise ConfigError(
            "With dropout, the model that learns is not the one that wrote the answers. Set "
            f"{'model.dropout' if config.model.dropout else 'model.lora.dropout'}=0."
        )
    for name, task in config.data.tasks.items():
        if not (config.grpo.rewards if task.rewards is None else task.rewards):
            raise ConfigError(
                f"The task {name!r} has no reward. Name a function or a built-in score, as in "
                '"grpo.rewards=[mine:correct]".'
            )
    if config.model.pretrained and not has_rate:
        return config.changed(optimizer={"lr": 5e-5 if config.model.lora else 1e-6})
    return config
