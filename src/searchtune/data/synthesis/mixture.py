"""The mixture of question kinds, the selection of unanswerable questions, and the train/test split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice

from searchtune.data.synthesis.collection import REQUEST_FAILED, QuestionCollector
from searchtune.data.synthesis.drafts import Kind
from searchtune.settings.synthesis import BUILT_IN_WEIGHTS, KindName, SynthSettings
from searchtune.types import Row
from searchtune.utils.errors import RunError
from searchtune.utils.funnel import Funnel
from searchtune.utils.logging import logger
from searchtune.utils.seeds import create_rng
from searchtune.utils.text import normalize_text


def collect_mixture(
    collector: QuestionCollector, settings: SynthSettings, seed: int, fill_collector: QuestionCollector | None = None
) -> tuple[list[Row], dict[str, Funnel]]:
    """Unanswerable questions are sampled from the other kinds alike, so wording does not identify them.

    `fill_collector` has the built-in writer, and makes up a model writer's shortfall."""
    if weights := settings.kind_weights:
        entries, funnels = _collect_weighted_kinds(collector, weights, settings.count, settings.fill)
    else:
        entries, funnels = _collect_shares(collector, settings)
    attempt_count = sum(funnel.input_count for funnel in funnels.values())
    if attempt_count == sum(funnel.drop_counts.get(REQUEST_FAILED, 0) for funnel in funnels.values()):
        raise RunError(
            f"all {attempt_count:,} attempts failed ({collector.last_error}); run the same command to resume"
        )
    if fill_collector and (shortfall := settings.count - len(entries)):
        logger.warning(
            f"The writer model gave {len(entries):,} questions; the built-in writer adds up to {shortfall:,}"
        )
        fill_entries, fill_funnels = _collect_weighted_kinds(fill_collector, BUILT_IN_WEIGHTS, shortfall, fill=True)
        entries += fill_entries
        funnels |= {f"built_in_{kind}": funnel for kind, funnel in fill_funnels.items()}

    create_rng(seed, "mixture").shuffle(entries)
    # In another order, because `split_by_entity` takes the test split from the start of `entries`.
    candidates = create_rng(seed, "unanswerable").sample(entries, len(entries))
    _hide_evidence(collector, candidates, round(len(entries) * settings.unanswerable))
    return entries, funnels


def split_by_entity(entries: Sequence[Row], test_share: float) -> tuple[list[Row], list[Row]]:
    """Return (train rows, test rows). Questions that are connected by an entity or a source stay in one split."""
    components = _find_components(entries)
    remaining_count = round(test_share * len(entries))
    test_components = set()
    for component, size in Counter(components).items():
        if size <= remaining_count:
            test_components.add(component)
            remaining_count -= size

    train_rows: list[Row] = []
    test_rows: list[Row] = []
    for entry, component in zip(entries, components, strict=True):
        (test_rows if component in test_components else train_rows).append(entry["row"])
    if remaining_count > len(test_rows):
        logger.warning(
            f"The test file has only {len(test_rows):,} questions, because the rest share entities or sources"
        )
    return train_rows, test_rows


def _collect_shares(collector: QuestionCollector, settings: SynthSettings) -> tuple[list[Row], dict[str, Funnel]]:
    entries: list[Row] = []
    funnels = {}
    for kind, target_count in compute_target_counts(settings).items():
        if kind is Kind.SINGLE_HOP and settings.fill:
            target_count = settings.count - len(entries)
        if not target_count:
            continue
        new_entries, funnels[kind.value] = collector.collect_questions(kind, target_count)
        entries += new_entries
        if len(new_entries) < target_count:
            suffix = "; single-hop questions replace the rest" if settings.fill and kind is not Kind.SINGLE_HOP else ""
            logger.warning(f"Found {len(new_entries):,} of {target_count:,} {kind.label} questions{suffix}")
    return entries, funnels


def _collect_weighted_kinds(
    collector: QuestionCollector, weights: Mapping[KindName, float], count: int, fill: bool
) -> tuple[list[Row], dict[str, Funnel]]:
    """With `fill`, the kinds that follow share a kind's shortfall, by weight."""
    entries: list[Row] = []
    funnels = {}
    remaining_count = count
    ordered_weights = list(weights.items())
    for index, (name, weight) in enumerate(ordered_weights):
        kind = Kind(name)
        target_count = round(remaining_count * weight / sum(weight for _, weight in ordered_weights[index:]))
        if not target_count:
            continue
        new_entries, funnels[kind.value] = collector.collect_questions(kind, target_count)
        entries += new_entries
        remaining_count -= len(new_entries) if fill else target_count
        if len(new_entries) < target_count:
            logger.warning(f"Found {len(new_entries):,} of {target_count:,} {kind.label} questions")
    return entries, funnels


def _hide_evidence(collector: QuestionCollector, entries: Sequence[Row], count: int) -> None:
    """Make up to `count` entries unanswerable. One whose answer is still found stays answerable."""
    candidates = (entry for entry in entries if entry["evidence"])
    while batch := list(islice(candidates, count)):
        for entry in collector.check_evidence_hidden(batch):
            row = {name: value for name, value in entry["row"].items() if name not in ("answers", "gold_ids")}
            entry["row"] = row | {"kind": "unanswerable", "answerable": False, "hidden_ids": entry["evidence"]}
            count -= 1


def compute_target_counts(settings: SynthSettings) -> dict[Kind, int]:
    """Single-hop questions come last, so that they can fill a shortfall of the other kinds."""
    if weights := settings.kind_weights:
        return {Kind(name): round(settings.count * weight / sum(weights.values())) for name, weight in weights.items()}
    how_to_count = round(settings.count * settings.how_to)
    factual_count = settings.count - how_to_count
    answerable_share = 1 - settings.how_to - settings.unanswerable
    single_hop_share = min(1, settings.single_hop / answerable_share) if answerable_share > 1e-9 else 0
    single_hop_count = round(factual_count * single_hop_share)
    return {
        Kind.MULTI_HOP: factual_count - single_hop_count,
        Kind.HOW_TO: how_to_count,
        Kind.SINGLE_HOP: single_hop_count,
    }


def _find_components(entries: Sequence[Row]) -> list[int]:
    """Return a component id per entry, by union-find over shared entities and sources."""
    parents = list(range(len(entries)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_indices: dict[tuple[str, str], int] = {}
    for index, entry in enumerate(entries):
        keys = [("entity", normalize_text(name)) for name in entry["entities"] if any(map(str.isalpha, name))]
        keys += [("source", link["source"]) for link in entry["row"]["chain"]]
        for key in keys:
            parents[find_root(index)] = find_root(first_indices.setdefault(key, index))
    return [find_root(index) for index in range(len(entries))]
