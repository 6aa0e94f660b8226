"""The generated corpus of a recipe's `[world]` table: passages, tasks, conversations and preference pairs."""

from pathlib import Path

from searchtune.data import toy_corpus
from searchtune.data.tasks import parse_task
from searchtune.settings.recipe import WorldSettings
from searchtune.types import Row, Task
from searchtune.utils.files import write_new_rows

QUESTION_COUNTS = {"train": 600, "validation": 48}
CHAT_TASK_COUNTS = {"train": 200, "validation": 24}


class GeneratedCorpus:
    def __init__(self, seed: int, settings: WorldSettings) -> None:
        self._seed = seed
        self._settings = settings
        test_count = settings.test_questions
        self._passages, self._questions = toy_corpus.generate_toy_corpus(
            seed, QUESTION_COUNTS | {"test": test_count}, settings.hard
        )
        chat_counts = CHAT_TASK_COUNTS | {"test": test_count // 2}
        self._chat_tasks = {
            split: toy_corpus.generate_chat_tasks(seed, split, chat_counts[split] if settings.full else 0, questions)
            for split, questions in self._questions.items()
        }
        self.cache_key = [seed, settings.full, settings.hard, test_count]
        """The values that determine the output of `write_files`."""
        self.rewrites_demos = bool(settings.full or settings.over_search)

    def build_tasks(self) -> dict[str, list[Task]]:
        return {split: [parse_task(dict(row)) for row in self._build_task_rows(split)] for split in self._questions}

    def write_files(self, directory: Path) -> None:
        rows_by_name = {"passages": self._passages} | {split: self._build_task_rows(split) for split in self._questions}
        if self._settings.full:
            rows_by_name["pairs"] = toy_corpus.generate_pairs(
                self._seed,
                self._questions["train"],
                self._chat_tasks["train"],
                include_wrong_answers=self._settings.hard,
            )
        write_new_rows({directory / f"{name}.jsonl": rows for name, rows in rows_by_name.items()})

    def build_conversations(self, demos: list[Row]) -> list[Row]:
        """Add redundant searches to `demos` at the `over_search` rate. `full` also adds replies to rubric tasks."""
        demos = [toy_corpus.add_redundant_search(self._seed, demo, self._settings.over_search) for demo in demos]
        if not self._settings.full:
            return demos
        return toy_corpus.generate_conversations(self._seed, demos, self._questions["train"], self._chat_tasks["train"])

    def _build_task_rows(self, split: str) -> list[Row]:
        chat_rows = ({key: value for key, value in row.items() if key != "replies"} for row in self._chat_tasks[split])
        return [*self._questions[split], *chat_rows]
