"""Runs benchmarks/gpu_check.py on the CPU at toy sizes."""

import json
import subprocess
import sys
from argparse import Namespace

import pytest

from tests.support.markers import needs_triton
from tests.support.paths import ROOT

BENCHMARKS = ROOT / "benchmarks"


@needs_triton
def test_every_part_passes_and_is_reported(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--device", "cpu", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert result.returncode == 0, report
    parts = {name.split("/")[0]: record.get("result") for name, record in report["parts"].items()}
    assert set(parts) == {"tests", "learning", "agreement", "rl_step", "decode", "training"}
    assert parts["decode"]["top_kernels"] and parts["training"]["top_kernels"]
    assert parts["rl_step"]["searchtune"][0]["tokens"] == parts["rl_step"]["trl"][0]["tokens"]
    assert len(report["targets"]) == 4
    assert "times as fast as trl" in (tmp_path / "rl_step-toy.log").read_text().splitlines()[-1]


@pytest.mark.parametrize(("code", "status"), [("__import__('time').sleep(60)", "timed out"), ("1/0", "failed")])
def test_failed_or_timed_out_part_is_recorded_without_raising(tmp_path, monkeypatch, code, status):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from gpu_check import Part, run_part

    _, record = run_part(Part("broken", f"-c {code}", 1 if status == "timed out" else 60), Namespace(out=tmp_path))
    assert record["status"] == status
    assert ("ZeroDivisionError" in record["log"]) == (status == "failed")
