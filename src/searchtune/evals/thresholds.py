"""Parses and checks `require` rules, the metric thresholds of a release gate."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from searchtune.evals.metrics import EMPTY_ESTIMATE, EVAL_METRICS, F_SCORE
from searchtune.types import Row
from searchtune.utils.errors import InputError

MAX_UNGRADED_FRACTION = 0.05
_RULE_PATTERN = re.compile(r"(\w+)(?:\.(change|rag))?(?:\.(low|high))?(?:@(\d{1,4}))?([<>]=?)([-+]?\d*\.?\d+)(%?)")
_OPERATORS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Threshold:
    rule: str
    metric_name: str
    reference: str | None
    """`change` tests the paired difference from the baseline, and `rag` that from each RAG baseline."""
    interval_end: str | None
    """`low` or `high` tests that end of the 95% interval instead of the point estimate."""
    budget: int | None
    comparator: str
    bound: float

    @classmethod
    def parse(cls, rule: str) -> "Threshold":
        if not (match := _RULE_PATTERN.fullmatch("".join(rule.split()))):
            raise InputError(
                f"`require`: {rule!r} is not a rule such as 'accuracy>=0.6', 'support.rag>0' or "
                "'accuracy.change.low@4>=-2%'; in a shell, put quotes around it"
            )
        name, reference, interval_end, budget, comparator, number, percent = match.groups()
        metric_names = [*EVAL_METRICS, F_SCORE]
        if name not in metric_names:
            nearest = get_close_matches(name, metric_names, n=1, cutoff=0)[0]
            raise InputError(f"`require`: no metric is named `{name}`; the nearest is `{nearest}`")
        bound = float(f"{number}e-2" if percent else number)
        if abs(bound) > (EVAL_METRICS[name].max_value if name in EVAL_METRICS else 1):
            raise InputError(f"`require`: {name} ranges from 0 to 1, so write {number}% in {rule!r}")
        if name == F_SCORE and (reference or interval_end):
            raise InputError(f"`require`: {name} has no interval and no paired difference")
        return cls(rule, name, reference, interval_end, None if budget is None else int(budget), comparator, bound)

    def check_estimate(self, result: Row) -> Row:
        estimate = self._get_estimate(result)
        return self._build_check(result, estimate["value"], estimate["ci"], [estimate])

    def check_difference(self, result: Row, baseline_result: Row, differences: Sequence[Row]) -> Row:
        """`differences` are all those of the summary."""
        key = {"model": result["name"], "baseline": baseline_result["name"], "measure": self.metric_name}
        key |= {name: result[name] for name in ("tasks", "budget")}
        difference = next((row for row in differences if key.items() <= row.items()), {})
        estimates = [self._get_estimate(result), self._get_estimate(baseline_result)]
        check = self._build_check(result, difference.get("difference"), difference.get("ci"), estimates)
        return check | {"baseline": baseline_result["name"]}

    def _get_estimate(self, result: Row) -> Row:
        return dict(result["measures"].get(self.metric_name, EMPTY_ESTIMATE))

    def _build_check(
        self, result: Row, value: float | None, interval: Sequence[float] | None, estimates: Sequence[Row]
    ) -> Row:
        """The check fails if `value` is missing, or if any of `estimates` has too many ungraded episodes."""
        if self.interval_end:
            value = interval[self.interval_end == "high"] if interval else None
        notes = ["it was not measured"] if value is None else []
        for estimate in estimates:
            if estimate["ungraded"] > MAX_UNGRADED_FRACTION * (total := estimate["n"] + estimate["ungraded"]):
                notes.append(f"{estimate['ungraded']:,} of {total:,} episodes are ungraded")
        passed = value is not None and not notes and _OPERATORS[self.comparator](round(value, 12), self.bound)
        metadata = {name: result[name] for name in ("name", "tasks", "budget")}
        return {"rule": self.rule} | metadata | {"value": value, "passed": passed, "note": notes[0] if notes else ""}
