"""Fails if this environment can import any of the modules named: ``python lacks.py MODULE...``."""

import importlib.util
import sys

found = [name for name in sys.argv[1:] if importlib.util.find_spec(name)]
sys.exit(f"These should not be installed: {found}" if found else 0)
