"""Running attempts concurrently until there are enough questions. A journal lets a resumed run skip finished ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice
from math import gcd
from pathlib import Path

from searchtune.data.synthesis.drafts import NOTHING_TO_ASK, Kind, QuestionSeed, strip_title_qualifier
from searchtune.data.synthesis.generator import QuestionGenerator
from searchtune.rewards.graders.fuzzy_match import STOPWORDS
from searchtune.rewards.graders.tokenizer import get_terms
from searchtune.search.index.local_search import Index
from searchtune.types import Row
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import ServiceError
from searchtune.utils.files import append_rows, recover_rows
from searchtune.utils.funnel import DroppedError, Funnel
from searchtune.utils.logging import logger, track_progress
from searchtune.utils.seeds import create_rng
from searchtune.utils.text import compute_question_key, normalize_text

REQUEST_FAILED = "a request failed, or its reply was unusable"
DUPLICATE = "near-duplicate"
DUPLICATE_JACCARD = 0.7  # the term-set similarity from which two questions are duplicates
QUERY_WORDS = 12
_ENTITY_KINDS = (Kind.MULTI_HOP, Kind.SINGLE_HOP, Kind.HOW_TO)
_EXHAUSTED_SEED_REASONS = ("no second passage confirms the seed", "no chain leads to the seed", NOTHING_TO_ASK)


class SeedSampler:
    """Permutes the user's queries or the index's passages in constant memory, with a stride coprime to their count."""

    def __init__(self, source: Sequence[str] | Index, seed: int) -> None:
        self._source = source
        rng = create_rng(seed, "seeds")
        size = len(source)
        self._start = rng.randrange(size)
        self._stride = rng.randint(1, size)
        while gcd(self._stride, size) != 1:
            self._stride = rng.randint(1, size)

    def __len__(self) -> int:
        return len(self._source)

    def get_seed(self, seed_index: int, visit_index: int) -> QuestionSeed:
        source_index = (self._start + seed_index * self._stride) % len(self)
        if not isinstance(self._source, Index):
            return QuestionSeed(self._source[source_index], None, visit_index)
        passage = self._source.get_by_index(source_index)
        query = strip_title_qualifier(passage.title) or " ".join(passage.text.split()[:QUERY_WORDS])
        return QuestionSeed(query, passage, visit_index, source_index)


class QuestionDeduplicator:
    """A duplicate has the same text as an earlier question, or its answer and either its sources or similar terms."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._by_answer: dict[str, list[tuple[set[str], set[str]]]] = defaultdict(list)

    def add_if_new(self, row: Row) -> bool:
        """Record `row` and return True, unless it is a duplicate."""
        key = compute_question_key(row["question"])
        terms = set(get_terms(row["question"])) - STOPWORDS
        if row["chain"] and row["chain"][0]["entity"] and row.get("kind") in (None, *_ENTITY_KINDS):
            answer_key = normalize_text(strip_title_qualifier(row["chain"][0]["entity"]))
            sources = set(row["gold_ids"])
        else:  # reference answers vary in wording, so quotes identify them
            quotes = sorted(normalize_text(link["quote"]) for link in row["chain"])
            answer_key = "\n".join([row["kind"], *quotes])
            sources = {*row["gold_ids"]} or {key}
        same_answer = self._by_answer[answer_key]
        if key in self._keys or any(
            sources == other_sources or len(terms & other_terms) >= DUPLICATE_JACCARD * len(terms | other_terms)
            for other_terms, other_sources in same_answer
        ):
            return False
        self._keys.add(key)
        same_answer.append((terms, sources))
        return True


class QuestionCollector:
    def __init__(
        self,
        question_generator: QuestionGenerator,
        seeds: SeedSampler,
        journal_path: Path,
        attempts_per_seed: int,
        max_consecutive_drops: int,
        concurrency: int,
        deduplicator: QuestionDeduplicator,
    ) -> None:
        self._question_generator = question_generator
        self._seeds = seeds
        self._journal_path = journal_path
        self._attempts_per_seed = attempts_per_seed
        self._max_consecutive_drops = max_consecutive_drops
        self._concurrency = concurrency
        self._journal_entries = {tuple(entry["attempt"]): entry for entry in recover_rows(journal_path)}
        self._deduplicator = deduplicator
        self.dropped_drafts: list[Row] = []
        self.last_error = ""

    def collect_questions(self, kind: Kind, count: int) -> tuple[list[Row], Funnel]:
        """Return up to `count` results of `generate_question`, in seed order regardless of completion order."""
        accepted: list[Row] = []
        funnel = Funnel(_EXHAUSTED_SEED_REASONS)
        consecutive_drops = 0

        def get_batch_size() -> int:
            """Use half of the attempts that the acceptance rate predicts, so that few paid attempts are surplus."""
            expected = (count - len(accepted)) * max(1, funnel.input_count // (2 * len(accepted) + 2))
            return min(expected, 4 * self._concurrency, self._max_consecutive_drops - consecutive_drops)

        with track_progress(kind.label, count) as advance:
            for entry in self._iterate_attempts(kind, get_batch_size):
                drop_reason = entry.get("dropped")
                if not drop_reason and not self._deduplicator.add_if_new(entry["row"]):
                    drop_reason = DUPLICATE
                funnel.record_outcome(drop_reason)
                if drop_reason:
                    consecutive_drops += 1
                    self._record_dropped_draft(entry, drop_reason)
                else:
                    consecutive_drops = 0
                    accepted.append(entry)
                    advance(f"{funnel.input_count:,} attempts")
                if len(accepted) == count or consecutive_drops == self._max_consecutive_drops:
                    break
        if consecutive_drops == self._max_consecutive_drops:
            logger.warning(
                f"Stopped after {consecutive_drops:,} consecutive dropped attempts; `patience` sets this limit"
            )
        return accepted, funnel

    def check_evidence_hidden(self, entries: Sequence[Row]) -> list[Row]:
        """Return the entries whose answer no solver finds once their `evidence` is hidden; all, without solvers."""

        async def check_entry(entry: Row) -> bool:
            row = entry["row"]
            try:
                if reviewer := self._question_generator.reviewer:
                    await reviewer.check_uncovered(row["question"], row.get("queries", []), entry["evidence"])
            except (DroppedError, ServiceError) as error:
                detail = error.details["detail"] if isinstance(error, DroppedError) else str(error)
                rule = str(error) if isinstance(error, DroppedError) else REQUEST_FAILED
                draft = {"question": row["question"], "hidden_ids": entry["evidence"], "detail": detail}
                self.dropped_drafts.append({"kind": "unanswerable", "rule": rule} | draft)
                return False
            return True

        return list(compress(entries, map_concurrently(check_entry, entries, self._concurrency)))

    def _record_dropped_draft(self, entry: Row, rule: str) -> None:
        """An exhausted seed has no draft, and is only counted."""
        if rule in _EXHAUSTED_SEED_REASONS:
            return
        kind, seed_index, visit_index = entry["attempt"]
        draft = entry.get("draft") or {name: entry.get("row", {}).get(name) for name in ("question", "chain")}
        seed_query = self._seeds.get_seed(seed_index, visit_index).query
        self.dropped_drafts.append({"kind": kind, "rule": rule, **draft, "seed": seed_query})

    def _iterate_attempts(self, kind: Kind, get_batch_size: Callable[[], int]) -> Iterator[Row]:
        """Visit every seed once, then revisit the seeds that are not exhausted."""
        seed_indices: Sequence[int] = range(len(self._seeds))
        for visit_index in range(self._attempts_per_seed):
            pending_indices = iter(seed_indices)
            revisit_indices = []
            while batch := [(kind, index, visit_index) for index in islice(pending_indices, get_batch_size())]:
                for entry in map_concurrently(self._run_attempt, batch, self._concurrency):
                    if entry.get("dropped") not in _EXHAUSTED_SEED_REASONS:
                        revisit_indices.append(entry["attempt"][1])
                    yield entry
            seed_indices = revisit_indices

    async def _run_attempt(self, attempt: tuple[Kind, int, int]) -> Row:
        if attempt in self._journal_entries:
            return self._journal_entries[attempt]
        kind, seed_index, visit_index = attempt
        entry: Row = {"attempt": attempt}
        try:
            seed = self._seeds.get_seed(seed_index, visit_index)
            entry |= await self._question_generator.generate_question(kind, seed)
        except DroppedError as reason:
            entry |= {"dropped": str(reason)} | ({"draft": reason.details} if reason.details else {})
        except ServiceError as error:  # not journaled, so the next run retries it
            if not self.last_error:
                logger.warning(
                    f"An attempt failed: {error}; failed attempts are counted, and the next run retries them"
                )
            self.last_error = str(error)
            return entry | {"dropped": REQUEST_FAILED, "draft": {"detail": str(error)}}
        append_rows(self._journal_path, [entry])
        return entry
