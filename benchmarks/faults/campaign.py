"""The campaign's command line: sets the stage, and runs one chain of faults for each seed."""

import argparse
import contextlib
import dataclasses
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.faults import places, process, results
from benchmarks.faults.chain import Chain, Fault
from benchmarks.faults.judge import Failure
from benchmarks.faults.plan import break_and_finish
from benchmarks.faults.reference import Reference
from benchmarks.faults.scenarios import SCENARIOS, Scenario, scenario_of

_VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    "JAXTRAIN_BUCKET_PATIENCE": "4",
    "HF_HUB_OFFLINE": "1",
}


def main() -> int:
    options = _parse()
    if options.report:
        rows = results.read(options.report)
    else:
        can_fill = places.isolate()
        if not can_fill:
            print("No disk is filled: that needs Linux's user namespaces.", file=sys.stderr)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
        with contextlib.ExitStack() as stack:
            rows = Campaign(options, can_fill, stack).run()
    print(results.report(rows))
    return int(any(row["failure"] for row in rows))


def _parse() -> argparse.Namespace:
    def seeds(text: str) -> range:
        first, _, end = text.partition(":")
        return range(int(first), int(end or int(first) + 1))

    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description="Break runs, and compare them with unbroken ones.")
    add = parser.add_argument
    add("--seeds", "--seed", type=seeds, default=range(10), help="N, or FIRST:END without END")
    add("--results", type=path, default="faults.jsonl", help="gets a line for each fault")
    add("--failures", type=path, default="failed-faults", help="keeps each run that fails")
    add("--scenario", choices=SCENARIOS, help="in place of the seed's own")
    add("--faults", "--kills", type=int, help="at most about so many for each seed")
    add("--report", type=path, nargs="+", metavar="FILE", help="only sums up these results")
    return parser.parse_args()


class Campaign:
    def __init__(
        self, options: argparse.Namespace, can_fill: bool, stack: contextlib.ExitStack
    ) -> None:
        self.options, self.can_fill = options, can_fill
        # Not a TemporaryDirectory, which the first child to exit would delete.
        self.scratch = Path(tempfile.mkdtemp(prefix="faults-")).resolve()
        stack.callback(shutil.rmtree, self.scratch)
        self.work, self.logs = self.scratch / "work", self.scratch / "logs"
        self.work.mkdir()
        if can_fill:
            stack.enter_context(places.small_disk(self.work))
        stack.enter_context(contextlib.chdir(self.work))
        self.server = stack.enter_context(contextlib.closing(places.Server()))
        (self.scratch / "empty").mkdir()
        os.environ.update(_VARIABLES, CLOUDSDK_CONFIG=str(self.scratch / "empty"))
        os.environ["JAXTRAIN_CACHE"] = str(self.work / "cache")
        os.environ["XDG_STATE_HOME"] = str(self.scratch / "state")
        process.import_everything()
        self.references: dict[str, Reference] = {}

    def run(self) -> list[results.Row]:
        rows = []
        for seed in self.options.seeds:
            scenario = SCENARIOS.get(self.options.scenario) or scenario_of(seed)
            if scenario.name not in self.references:
                home = self.scratch / scenario.name
                self.references[scenario.name] = Reference(scenario, self.work, home)
            began, cpu_before = time.monotonic(), sum(os.times()[:4])
            faults, failure = self._run_seed(seed, scenario)
            shared = {"seed": seed, "scenario": scenario.name, "failure": failure}
            new = [shared | dataclasses.asdict(fault) for fault in faults]
            results.append(self.options.results, new)
            rows += new
            seconds, cpu = time.monotonic() - began, sum(os.times()[:4]) - cpu_before
            took = f"{len(faults)} faults in {seconds:.0f} s ({cpu:.0f} s of CPU)"
            print(f"seed {seed}, {scenario.name}: {took}; {failure or 'passed'}", file=sys.stderr)
        return rows

    def _run_seed(self, seed: int, scenario: Scenario) -> tuple[list[Fault], str | None]:
        reference = self.references[scenario.name]
        scenario.set_up(self.work)
        shutil.copytree(reference.home / "cache", self.work / "cache")
        shutil.rmtree(self.logs, ignore_errors=True)
        self.logs.mkdir()
        run = places.Bucket(self.server) if scenario.in_bucket else places.Folder(self.work / "run")
        chain = Chain(scenario, seed, run, self.work, self.logs)
        try:
            with contextlib.closing(chain):
                count = self.options.faults or scenario.faults
                break_and_finish(chain, reference, count, self.can_fill)
        except Failure as failure:
            self.server.call("recover")
            self._keep(seed, chain)
            # The end was not reached, or was wrong, so none of these faults has passed.
            faults = chain.faults or [Fault("none", "before the first fault")]
            return [dataclasses.replace(fault, outcome="failed") for fault in faults], str(failure)
        return chain.faults, None

    def _keep(self, seed: int, chain: Chain) -> None:
        self.options.failures.mkdir(parents=True, exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix=f"seed-{seed}-", dir=self.options.failures))
        shutil.copytree(self.logs, kept / "logs")
        shutil.copytree(self.work / "cache", kept / "cache")
        for name in chain.run.names():
            (kept / "run" / name).parent.mkdir(parents=True, exist_ok=True)
            (kept / "run" / name).write_bytes(chain.run.read(name))
        results.append(kept / "faults.jsonl", map(dataclasses.asdict, chain.faults))
