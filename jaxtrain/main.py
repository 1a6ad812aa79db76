"""The `jaxtrain` command, also run as `python -m jaxtrain.main`."""

import contextlib
import importlib
import signal
import sys
import traceback
from collections.abc import Sequence

from jaxtrain.cli import console, interrupts
from jaxtrain.errors import (
    ConfigError,
    DataError,
    Interrupted,
    JaxtrainError,
    is_disk_full,
    is_peer_lost,
    one_line,
    printable,
)

_MODULES = {"eval": "evaluate"}
_ANSWER_ON_STDOUT = ("eval", "generate", "chat", "inspect", "compare", "benchmark", "check")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and gives its exit status."""
    try:
        interrupts.never_lose_interrupt()
        console.guard_streams()
        _run(sys.argv[1:] if arguments is None else arguments)
    except JaxtrainError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, ConfigError | DataError) else 1
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except console.AnswerLost as lost:
        if not isinstance(lost.__cause__, BrokenPipeError):  # As in `jaxtrain generate ... | head`.
            print(f"error: {lost}", file=sys.stderr)
        return 1
    except OSError as error:
        if not is_disk_full(error):
            raise
        print(f"error: {_describe_full_disk(error)}", file=sys.stderr)
        return 1
    except (RuntimeError, ValueError) as error:
        if not is_peer_lost(error):
            raise
        print(f"error: {_describe_lost_peer(error)}", file=sys.stderr)
        return 1
    return 0


def _run(arguments: Sequence[str]) -> None:
    from jaxtrain.cli import gpus, parser  # Only now does a Ctrl-C during an import end quietly.
    from jaxtrain.config import targets, trust

    parsed = parser.parse(arguments)
    console.show_notices()
    gpus.choose_cpu_without_a_card()
    if not getattr(parsed, "card", None):
        gpus.skip_unused_plugin()
    targets.search_working_folder()
    name = _MODULES.get(parsed.command, parsed.command)
    command = importlib.import_module(f"jaxtrain.cli.{name}")
    answers_in_files = getattr(parsed, "out", None) and parsed.command != "inspect"
    answers = parsed.command in _ANSWER_ON_STDOUT and not answers_in_files
    with (
        trust.trusting(getattr(parsed, "trust_code", False)),
        console.answering() if answers else contextlib.nullcontext(),
    ):
        command.run(parsed)


def _describe_full_disk(error: OSError) -> str:
    writer = traceback.extract_tb(error.__traceback__)[-1]
    file = error.filename or f"the file that {writer.filename} writes in line {writer.lineno}"
    return (
        f"Cannot write {one_line(str(file))}: {error.strerror}. Make room, and run the command "
        "again. Training goes on from its last checkpoint."
    )


def _describe_lost_peer(error: Exception) -> str:
    return (
        "The link to another process of this run broke; that one's own output may say why. Start "
        "all of them again, and training goes on from its last checkpoint. JAX reported: "
        f"{one_line(str(error)):.400}"
    )


if __name__ == "__main__":
    sys.exit(main())
