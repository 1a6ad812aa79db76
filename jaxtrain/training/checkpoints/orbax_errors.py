"""Makes a failure inside Orbax come in time, once, and in a line."""

import functools
import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

from jaxtrain.storage.paths import is_remote


def for_orbax(path: Path) -> epath.Path:
    """Sets Orbax up for `path`, and gives it in full: a relative one fails in the background."""
    logging.getLogger("absl").addFilter(_is_no_traceback)
    if getattr(sys.unraisablehook, "func", None) is not _on_unraisable:
        sys.unraisablehook = functools.partial(_on_unraisable, sys.unraisablehook)
    if is_remote(path):
        from jaxtrain.storage.buckets import patience  # Its client takes a second to import.

        # TensorStore would try for a quarter of an hour, and Orbax has no option for that.
        pause = min(max(patience(), 0.1), 1e6) / 18
        first, longest = f"{pause / 64:f}s", f"{pause:f}s"  # It cannot read an exponent.
        retries = {"max_retries": 24, "initial_delay": first, "max_delay": longest}
        tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT["gcs_request_retries"] = retries
    return epath.Path(path.resolve())


def cause_of(error: BaseException) -> str:
    """An error of Orbax's, without TensorStore's pages of detail."""
    return re.split(r" \[(source locations|tensorstore_spec|os_error_code)", str(error))[0][:900]


def _is_no_traceback(line: logging.LogRecord) -> bool:
    # Orbax logs one in each thread that an error passes through, and then raises the error.
    return not (line.exc_info and "orbax" in line.pathname)


def _on_unraisable(previous: Callable[[Any], Any], event: Any) -> None:
    # When one array fails, Orbax closes the loop that TensorStore's other transfers report to.
    if event.object is not None or str(event.exc_value) != "Event loop is closed":
        previous(event)
