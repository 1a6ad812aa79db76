"""`jaxtrain check`."""

import argparse
import json
import logging

from jaxtrain.cli import runtime
from jaxtrain.config.schema import Config
from jaxtrain.errors import JaxtrainError, printable


def run(arguments: argparse.Namespace) -> None:
    """Prints the report as it grows, so that even a crash of the process leaves some of it."""
    runtime.collect_garbage_rarely()
    runtime.tune_cpu(Config())
    runtime.start_jax()
    import jax

    from jaxtrain.checks import suite, workload
    from jaxtrain.checks.environment import describe_environment

    logger = logging.getLogger("jaxtrain")
    logger.setLevel(max(logger.level, logging.WARNING))  # The trainer's notices name paths.

    def show(lines: list[str]) -> None:
        if jax.process_index() == 0 and not arguments.json:
            print(printable("\n".join(lines)), flush=True)

    environment, results = describe_environment(), {}
    show([*suite.environment_lines(environment), ""])
    for name, result in suite.run_checks(workload.sizes_for_device()):
        results[name] = result
        show(suite.result_lines(name, result))
    failed = [name for name, result in results.items() if result["status"] == "failed"]
    show(["", f"Failed: {', '.join(failed)}." if failed else "No check failed."])
    if jax.process_index() == 0 and arguments.json:
        print(json.dumps({"ok": not failed, **environment, "checks": results}), flush=True)
    if failed:
        raise JaxtrainError(
            f"This machine failed the check of {', '.join(failed)}. Please put the whole report "
            "into a bug report."
        )
