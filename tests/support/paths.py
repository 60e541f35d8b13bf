"""Paths of the files that tests read."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VERSION_1 = ROOT / "tests" / "stored" / "version1"
DATA_DIRECTORY = ROOT.parent / "shared" / "data"

needs_reference_data = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="no reference data")
