"""Seconds for ``--help``, and the bytes that ``inspect`` reads of a large checkpoint.

.venv/bin/python benchmarks/startup.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from measuring import header, in_new_process, row, timed
from memory import write


def median_seconds(*arguments):
    command = [sys.executable, *arguments]
    return statistics.median(
        timed(subprocess.run, command, check=True, capture_output=True)[1] for _ in range(9)
    )


def inspected(directory):
    """The bytes fetched from the disk, with none of the checkpoint in the page cache."""
    from trtquant.compiler.checkpoint_report import report_of
    from trtquant.core.target import Target

    os.sync()
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    _, seconds = timed(report_of, directory, Target(120), None)
    return psutil.Process().io_counters().read_bytes - before, seconds


def main():
    header("Command", "Figure")
    row("`python -c pass`", f"{median_seconds('-c', 'pass'):.2f} s")
    row("`trtquant --help`", f"{median_seconds('-m', 'trtquant', '--help'):.2f} s")
    with tempfile.TemporaryDirectory() as name:
        in_new_process(write, True, Path(name))
        size = sum(path.stat().st_size for path in Path(name).iterdir())
        read, seconds = in_new_process(inspected, Path(name))
    row(f"`inspect` of {size / 1e9:.1f} GB, after its imports", f"{read / 1e9:.2f} GB read, {seconds:.0f} s")


if __name__ == "__main__":
    main()
