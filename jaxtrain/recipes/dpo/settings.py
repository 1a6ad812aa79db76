"""The config of preference tuning: a language model's, with a gentler rate. Imports no JAX."""

from jaxtrain import Config, with_model_defaults


def configure(config: Config) -> Config:
    """`config` with the defaults of DPO, after the checks that need no data."""
    has_rate = "lr" in config.optimizer.given()
    # The reference has no dropout, so that of a run to start from is not inherited.
    config = with_model_defaults(config.with_defaults(data={"pack": False}, model={"dropout": 0}))
    if config.model.pretrained and not has_rate:
        return config.changed(optimizer={"lr": 5e-5 if config.model.lora else 1e-6})
    return config
