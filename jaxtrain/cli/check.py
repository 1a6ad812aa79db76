"""`jaxtrain check`. Run as a module, it makes the check of the resume alone, for the command."""

import argparse
import json
import logging
import subprocess
import sys
from typing import Any

from jaxtrain.cli import runtime
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError, JaxtrainError, printable
from jaxtrain.training.determinism import make_repeatable

logger = logging.getLogger(__name__)

_CHILD = [sys.executable, "-m", __name__]
_CHILD_SECONDS = 600


def run(arguments: argparse.Namespace) -> None:
    """Prints the report as it grows, so that even a crash of the process leaves some of it."""
    results = {"resume": _resume_in_child()} if runtime.may_use_gpu() else {}
    _start()
    import jax

    from jaxtrain.tools.checks import suite, workload
    from jaxtrain.tools.checks.environment import describe_environment

    def show(lines: list[str]) -> None:
        if jax.process_index() == 0 and not arguments.json:
            print(printable("\n".join(lines)), flush=True)

    environment, sizes = describe_environment(), workload.sizes_for_device()
    show([*suite.environment_lines(environment), ""])
    for name in suite.CHECKS:
        results[name] = suite.agreed(results.pop(name, {}) or suite.run_check(name, sizes))
        show(suite.result_lines(name, results[name]))
    failed = [name for name, result in results.items() if result["status"] == "failed"]
    show(["", f"Failed: {', '.join(failed)}." if failed else "No check failed."])
    if jax.process_index() == 0 and arguments.json:
        print(json.dumps({"ok": not failed, **environment, "checks": results}), flush=True)
    if failed:
        raise JaxtrainError(
            f"This machine failed the check of {', '.join(failed)}. Please put the whole report "
            "into a bug report."
        )


def _start() -> None:
    runtime.collect_garbage_rarely()
    runtime.tune_cpu(Config())
    runtime.start_jax()
    notices = logging.getLogger("jaxtrain")
    notices.setLevel(max(notices.level, logging.WARNING))  # The trainer's notices name paths.


def _resume_in_child() -> dict[str, Any]:
    """Runs the resume check in a child process.

    XLA reads the flags of `train.deterministic` once, and here they would lower the measured speed.

    The child ends before this process takes the GPUs. Under a launcher, the children join each
    other as their parents do afterwards.
    """
    logger.info("Checking the resume first, in a process of its own.")
    try:
        child = subprocess.run(_CHILD, stdout=subprocess.PIPE, timeout=_CHILD_SECONDS)
        return json.loads(child.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return _failure(f"its process did not end within {_CHILD_SECONDS} seconds")
    except (IndexError, ValueError):
        return _failure(f"its process ended with status {child.returncode}, and no result")


def _resume_under_flags() -> dict[str, Any]:
    try:
        make_repeatable()
    except ConfigError as conflict:
        return _failure(str(conflict))
    _start()
    from jaxtrain.tools.checks import suite, workload

    return suite.run_check("resume", workload.sizes_for_device())


def _failure(summary: str) -> dict[str, Any]:
    return {"status": "failed", "summary": summary, "figures": {}, "seconds": 0}


if __name__ == "__main__":
    print(json.dumps(_resume_under_flags()), flush=True)
