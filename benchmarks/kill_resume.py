"""Breaks real runs with a seeded mix of faults, and compares each with the unbroken run.

    python benchmarks/kill_resume.py [--seeds 0:10] [--results FILE]
    python benchmarks/kill_resume.py --report FILE...

Exits with 1 if any run fails. docs/reference/faults.md has the method.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from benchmarks.faults.campaign import main

    sys.exit(main())
