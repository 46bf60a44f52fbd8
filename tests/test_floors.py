"""`make test-floors` must install the very releases that the package declares as its oldest."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_declared_floor_is_tested():
    project = (ROOT / "pyproject.toml").read_text("utf-8").partition("[project]")[2]
    declared = re.findall(r'"([\w-]+)>=([\d.]+)"', project)
    pins = (ROOT / "requirements/floors.txt").read_text("utf-8")
    tested = re.findall(r"(?m)^(\S+)==(\S+)$", pins)
    assert len(tested) > 10
    assert set(declared) == set(tested)
