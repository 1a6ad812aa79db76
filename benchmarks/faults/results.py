"""The results file, of one JSON line a fault, and the table that sums such files up."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

OUTCOMES = ("identical", "warned", "stopped", "failed")
Row = dict[str, Any]


def append(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows))


def read(paths: Iterable[Path]) -> list[Row]:
    return [json.loads(line) for path in paths for line in path.read_text("utf-8").splitlines()]


def report(rows: Sequence[Row]) -> str:
    """Markdown: the counts by kind and outcome, then by scenario, then each seed that failed."""
    lines = [f"| Fault | Landed | {' | '.join(map(str.capitalize, OUTCOMES))} |"]
    lines.append("|---|" + "---:|" * (1 + len(OUTCOMES)))
    for kind in sorted({row["kind"] for row in rows}, key=str.lower):
        lines.append(_counts(kind, [row for row in rows if row["kind"] == kind]))
    lines.append(_counts("**All**", rows))
    scenarios = Counter(row["scenario"] for row in rows).most_common()
    seeds = len({row["seed"] for row in rows})
    lines += ["", f"{seeds} seeds. Faults by run: {', '.join(f'{s} {n}' for s, n in scenarios)}."]
    failures = {(row["seed"], row["failure"]) for row in rows if row["failure"]}
    lines += [f"- Seed {seed} failed: {' '.join(text.split())}" for seed, text in sorted(failures)]
    return "\n".join(lines)


def _counts(name: str, rows: Sequence[Row]) -> str:
    counts = Counter(row["outcome"] for row in rows)
    return f"| {name} | {len(rows)} | {' | '.join(str(counts[name]) for name in OUTCOMES)} |"
