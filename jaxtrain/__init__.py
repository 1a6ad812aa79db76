"""A functional JAX/Flax training library.

The public names are the imports of `__init__.pyi`. Each loads on first use, so importing the
package touches no device and no JAX setting.
"""

import ast as _ast
import importlib.resources as _resources
from importlib import import_module as _import_module

__version__ = "0.1.0"

_MODULES = {
    alias.name: node.module
    for node in _ast.parse((_resources.files(__name__) / "__init__.pyi").read_bytes()).body
    if isinstance(node, _ast.ImportFrom)
    for alias in node.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
    return getattr(_import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
