"""A functional JAX/Flax training library.

The public names are the imports of `__init__.pyi`. Each loads on first use, so importing the
package touches no device and no JAX setting.
"""

import lazy_loader as _lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
