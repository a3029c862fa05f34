"""The map in docs/architecture.md against the source."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "rayloom"


def test_the_tests_folders_are_the_sources():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")} - {"gpu"}
    assert folders <= {path.name for path in SOURCE.iterdir()}


def test_the_table_of_packages_names_every_folder_and_no_other():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    packages = {path.parent.relative_to(SOURCE).as_posix() for path in SOURCE.glob("*/**/__init__.py")}
    packages -= {name for name in packages if name.endswith("/kernels")}
    assert set(re.findall(r"`([\w/]+)/`", text.partition("\n## ")[0])) == packages
