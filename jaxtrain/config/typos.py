"""Slips of the keyboard that a YAML parser or the schema would report as something else."""

import re

_ADVICE = {
    r"\t": "Use spaces, not tabs.",
    r"\xa0": "It has a no-break space: use a plain one.",
    r"\u3000|\w：": "It has a full-width space or colon: use a plain one.",
    r"^```": "Remove the ``` lines.",
    r'^[^"]*"[^"]*\\': "In double quotes \\ starts an escape: write paths with /.",
    r"^ *\w+:[^\s/\\]": "Put a space after the colon.",
    r"^ *[\w.]+ *=": "In a file, write `key: value`.",
    r"[:,\[-] ?\*\W|: \[[^\]]*\] ?[^\s#,}]": "Put a path that starts with * or [ in quotes.",
    r"^[\d.]+,[\d,.]+$": "Write numbers as 1000 and 0.5, with no comma.",
    r"^None$": "For no value, write null.",
}


def advice(*lines: str) -> str:
    """A sentence, with a leading space, on the first slip in a line, key or value; or nothing."""
    for line in lines:
        for pattern, sentence in _ADVICE.items():
            if re.search(pattern, line[:500]):
                return f" {sentence}"
    return ""
