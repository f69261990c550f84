"""The shapes in the device half's annotations are the shapes that it really passes around."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.oldest


def test_the_annotated_shapes_hold():
    command = [sys.executable, "-m", "tests.checked_shapes"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.stdout == "The shapes hold, and a wrong one is caught.\n", result.stderr
