"""The campaign's judge rejects what it must, and a few real faults pass it."""

import copy
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmarks.faults import judge, results

ROOT = Path(__file__).parents[2]
LINES = [
    json.dumps({"step": step, "train/loss": 1 / step, "perf/step_ms": step}) for step in (1, 2, 3)
]
WEIGHTS = {"latest": {"w": "aa", "b": "bb"}, "best": {"w": "cc", "b": "dd"}}
NO_EXCUSES = judge.Excuses()


def events(*steps):
    file = io.BytesIO()
    for step in steps:
        event = Event(step=step, summary={"value": [{"tag": "loss", "simple_value": step}]})
        RecordWriter(file).write(event.SerializeToString())
    return file.getvalue()


def outcome(lines=LINES, records=None, weights=WEIGHTS):
    files = {
        "metrics.jsonl": "\n".join(lines).encode(),
        "tensorboard/events.out.tfevents.1": records or events(1, 2, 3),
    }
    return judge.Outcome(copy.deepcopy(weights), judge.read_logs(files), {})


def test_only_timings_may_differ():
    slower = [line.replace('step_ms": ', 'step_ms": 9') for line in LINES]
    judge.check_outcome(outcome(slower), outcome(), NO_EXCUSES)


@pytest.mark.parametrize(
    ("planted", "verdict"),
    [
        ({"weights": WEIGHTS | {"latest": {"w": "ab", "b": "bb"}}}, "1 latest weights differ"),
        ({"weights": WEIGHTS | {"best": "error: checkpoints/4 is damaged"}}, "does not load"),
        ({"lines": [*LINES, LINES[-1]]}, "metrics.jsonl holds .* twice"),
        ({"lines": LINES[1:]}, "metrics.jsonl lacks"),
        ({"lines": LINES[::-1]}, "out of order"),
        ({"lines": [line.replace("0.5", "0.4") for line in LINES]}, "wrongly"),
        ({"lines": [*LINES, '{"step": 4, "tra']}, "unreadable line"),
        ({"records": events(1, 2, 2, 3)}, "tensorboard holds .* twice"),
        ({"records": events(1, 2, 3)[:-1] + b"?"}, "tensorboard lacks"),
    ],
)
def test_the_judge_finds_what_is_planted(planted, verdict):
    with pytest.raises(judge.Failure, match=verdict):
        judge.check_outcome(outcome(**planted), outcome(), NO_EXCUSES)


def test_an_excuse_covers_only_what_was_destroyed():
    excuses = judge.Excuses(lost={("metrics.jsonl", (3, "train/loss", 1 / 3))})
    judge.check_outcome(outcome(LINES[:2]), outcome(), excuses)
    with pytest.raises(judge.Failure, match="lacks"):
        judge.check_outcome(outcome(LINES[:1]), outcome(), excuses)


def test_the_judge_finds_a_traceback():
    crash = subprocess.run([sys.executable, "-c", "1 / 0"], capture_output=True, text=True)
    with pytest.raises(judge.Failure, match="traceback: ZeroDivisionError"):
        judge.check_output(f"step 3\n{crash.stderr}")


def test_a_message_must_name_the_very_file():
    output = "Resuming from run/checkpoints/4\nwarning: run/checkpoints/40 is damaged.\n"
    assert judge.says(output, "warning", ["checkpoints/40"])
    assert not judge.says(output, "warning", ["checkpoints/4"])
    assert not judge.says(output, "error", ["checkpoints/40"])


def test_parts_add_up(tmp_path):
    row = {"scenario": "text", "kind": "SIGHUP", "outcome": "identical", "failure": None}
    results.append(tmp_path / "a", [row | {"seed": 0}])
    results.append(tmp_path / "a", [row | {"seed": 1, "outcome": "stopped"}])
    results.append(tmp_path / "b", [row | {"seed": 2, "outcome": "failed", "failure": "hang"}])
    report = results.report(results.read([tmp_path / "a", tmp_path / "b"]))
    assert "| SIGHUP | 3 | 1 | 0 | 1 | 1 |" in report
    assert "Seed 2 failed: hang" in report


@pytest.mark.skipif(sys.platform != "linux", reason="forks after its imports")
@pytest.mark.usefixtures("all_cores")
def test_a_run_comes_through_a_few_real_faults(tmp_path):
    script = ROOT / "benchmarks/kill_resume.py"
    arguments = [sys.executable, script, "--seeds", "1", "--scenario", "text", "--faults", "6"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = results.read([tmp_path / "faults.jsonl"])
    assert len(rows) >= 6
    assert len({row["kind"] for row in rows}) >= 3
