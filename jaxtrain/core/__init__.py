"""The pure core: state, loss, steps, optimizers and sharding."""
