"""Devices that stand for cards that are not there. XLA's GPU compiler compiles for them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax.experimental import topologies

from jaxtrain.core.target import Target, building_for
from jaxtrain.errors import ConfigError
from jaxtrain.tools.planning.cards import Card, memory_fraction

_CUDNN = 9, 13

COMPILER_OPTIONS = {"xla_gpu_experimental_disable_binary_libraries": True}
"""JAX 0.12 would load cuDNN to build its kernels. The program still calls cuDNN and cuBLAS."""


@contextlib.contextmanager
def absent_cards(card: Card, count: int) -> Iterator[list[Any]]:
    """Gives `count` devices to make a mesh of. Within it, steps are built for them."""
    jax.devices()  # Loads the plugin.
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_target_config(card), topology=f"1x1x{count}"
        )
    except NotImplementedError:
        raise ConfigError(
            "JAX's CUDA plugin has not started. To see why, run: JAX_PLATFORMS=cpu python -c "
            '"import jax; jax.devices()"'
        ) from None
    capability = float("{}.{}".format(*card.capability))
    memory = int(card.memory_mib * 2**20 * memory_fraction())
    # JAX's attention would ask the library and the first card, and has no way to be told.
    answers: dict[str, Any] = {
        "check_cudnn_version": lambda: 10_000 * _CUDNN[0] + 100 * _CUDNN[1],
        "check_compute_capability": lambda least: float(least) <= capability,
    }
    target = Target("gpu", card.kind, capability, memory, is_planned=True)
    with building_for(target), mock.patch.multiple(jax_cudnn, **answers):
        try:
            yield list(topology.devices)
        except RuntimeError as error:
            if "Unknown backend" not in str(error):
                raise
            raise ConfigError(
                "The step calls back to Python, as jax.debug.print does, and JAX compiles that "
                "only for a card that is there. The card would wait for each call: take it out."
            ) from error


def _target_config(card: Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = card.capability
    reserved = 1024 if major >= 8 else 0
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.kind}"
        dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            device_memory_size: {card.memory_mib * 2**20}
            memory_bandwidth: {int(card.bandwidth * 1e9)}
            l2_cache_size: {card.l2_mib * 2**20}
            clock_rate_ghz: {card.clock_ghz}
            core_count: {card.cores}
            fpus_per_core: {card.lanes}
            threads_per_core_limit: {card.threads}
            shared_memory_per_core: {card.shared_kib * 1024}
            shared_memory_per_block_optin: {card.shared_kib * 1024 - reserved}
            shared_memory_per_block: 49152
            threads_per_warp: 32
            threads_per_block_limit: 1024
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
