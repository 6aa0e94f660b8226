"""Directories that tests read."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
FIXTURES = TESTS / "fixtures"
STORED = TESTS / "stored" / "0.1"
SHARED = ROOT.parent / "shared" / "data"
