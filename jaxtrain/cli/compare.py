"""`jaxtrain compare`."""

import argparse
import json

from jaxtrain.storage.paths import as_path
from jaxtrain.tools.compare.logs import open_log
from jaxtrain.tools.compare.plot import check_plot, plot
from jaxtrain.tools.compare.report import compare, shown_keys
from jaxtrain.tools.compare.table import describe


def run(arguments: argparse.Namespace) -> None:
    """Prints the runs side by side, and draws their curves if asked to."""
    file = None if arguments.plot is None else as_path(arguments.plot).expanduser()
    if file:
        check_plot(file)
    logs = [open_log(name) for name in arguments.runs]
    report, keys = compare(logs), shown_keys(logs)
    print(json.dumps(report) if arguments.json else "\n".join(describe(report, keys)))
    if file:
        plot(logs, keys, file)
