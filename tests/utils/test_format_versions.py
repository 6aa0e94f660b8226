"""A file with an unsupported format version is rejected, with a remedy specific to the file type."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from searchtune import InputError
from searchtune.search.index.local_search import Index
from searchtune.training.checkpoints import CheckpointManager
from searchtune.utils.spending import SpendingLedger
from tests.support.paths import TESTS


def set_format_version(path, version):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))


@pytest.mark.parametrize(
    ("version", "expected"),
    [(1, "older release.*`searchtune index"), (4, "upgrade searchtune$"), (None, "from a backup")],
)
def test_index_rejects_unsupported_version(tmp_path, version, expected):
    directory = shutil.copytree(TESTS / "stored_index", tmp_path / "index")
    set_format_version(directory / "searchtune-index.json", version)
    with pytest.raises(InputError, match=expected):
        Index(directory)


@pytest.mark.parametrize(
    ("version", "expected"), [(0, "--model .*step-000002 and a new --out"), (99, "upgrade searchtune")]
)
def test_checkpoint_rejects_unsupported_version(tmp_path, version, expected):
    directory = shutil.copytree(TESTS / "stored" / "0.1" / "rl", tmp_path / "rl")
    set_format_version(directory / "checkpoints" / "step-000002" / "trainer_state.json", version)
    with pytest.raises(InputError, match=expected):
        CheckpointManager(directory).truncate_logs()


def test_spending_ledger_rejects_newer_version(tmp_path):
    with closing(sqlite3.connect(tmp_path / "spending.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="upgrade searchtune"):
        SpendingLedger(tmp_path).get_totals()
