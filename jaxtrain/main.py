"""The `jaxtrain` command, also run as `python -m jaxtrain.main`."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from jaxtrain.cli import console, interrupts, parser
from jaxtrain.errors import ConfigError, DataError, Interrupted, JaxtrainError, printable

_MODULES = {"eval": "evaluate"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and gives its exit status."""
    parsed = parser.parse(sys.argv[1:] if arguments is None else arguments)
    console.show_notices()
    interrupts.never_lose_interrupt()
    # As `python -m` does, so that `module:name` finds the user's files under either spelling.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        name = _MODULES.get(parsed.command, parsed.command)
        importlib.import_module(f"jaxtrain.cli.{name}").run(parsed)
    except JaxtrainError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, ConfigError | DataError) else 1
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # Such as `jaxtrain generate ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
