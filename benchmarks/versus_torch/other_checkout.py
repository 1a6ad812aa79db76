"""`other_checkout.py CHECKOUT ARGUMENTS` is that checkout's `jaxtrain ARGUMENTS`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, sys.argv.pop(1))
    import jaxtrain
    from jaxtrain.main import main

    # If it has no `jaxtrain.tools`, the callback that takes turns comes from this checkout.
    jaxtrain.__path__.append(str(Path(__file__).parents[2] / "jaxtrain"))
    sys.exit(main())
