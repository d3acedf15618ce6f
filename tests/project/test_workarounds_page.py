"""docs/workarounds.md names functions and tests, which must still exist under those names."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/workarounds.md").read_text()


def defines(file, name):
    path = ROOT / file
    return path.exists() and re.search(rf"(?m)^ *(def |class )?{name}[(: ]", path.read_text())


def test_every_function_and_test_that_it_names_exists():
    named = re.findall(r"([\w/]+\.py)::([\w:]+)", PAGE)
    assert named
    missing = [(file, name) for file, names in named for name in names.split("::") if not defines(file, name)]
    assert missing == []


def test_it_names_every_file_of_workarounds():
    files = [str(path.relative_to(ROOT)) for path in ROOT.glob("converters/workarounds/[!_]*.py")]
    assert [file for file in files if file not in PAGE] == []
