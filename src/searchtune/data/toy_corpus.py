"""Generates a fictional corpus with multi-hop questions, rubric tasks, SFT conversations and preference pairs.

The facts are invented so that answers require search, and the conversations vary in quality so that RL can improve."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from random import Random

from searchtune.agent.loop import LAST_TURN_NOTICE
from searchtune.types import Row
from searchtune.utils.seeds import create_rng

ENTITIES_PER_KIND = 100
UNANSWERABLE_INTERVAL = 5  # coprime to the 4 hop counts, so every hop count gets unanswerable questions


@dataclass(frozen=True)
class EntityRelation:
    """A relation from the subject of a passage to a target of type `target_kind`."""

    target_kind: str
    statement_templates: tuple[str, ...]
    """`{}` is the target."""
    query_templates: tuple[str, ...] = ()
    """`{}` is the subject. A question if the subject is a town; otherwise a noun phrase that describes the target."""


KnowledgeGraph = dict[str, dict[EntityRelation, str]]
"""Subject -> relation -> target."""

# Chains run film -> book -> person -> town, or company -> person -> town.
# Relations without `query_templates` are distractors.
RELATIONS_BY_KIND = {
    "book": (
        EntityRelation(
            "person",
            ("was written by {}", "is a novel by {}", "is the work of {}"),
            ("the author of {}", "the writer of {}"),
        ),
        EntityRelation("year", ("came out in {}", "was printed in {}")),
    ),
    "company": (
        EntityRelation(
            "person",
            ("was founded by {}", "was started by {}", "was set up by {}"),
            ("the founder of {}", "the person who started {}"),
        ),
        EntityRelation("year", ("opened in {}", "has traded since {}")),
    ),
    "person": (
        EntityRelation(
            "town",
            ("was born in {}", "is a native of {}", "comes from {}"),
            ("the birthplace of {}", "the home town of {}"),
        ),
        EntityRelation("year", ("retired in {}", "won a prize in {}")),
    ),
    "town": (
        EntityRelation(
            "river",
            ("lies on the river {}", "stands by the river {}", "is crossed by the river {}"),
            ("Which river runs through {}?", "What river flows past {}?"),
        ),
        EntityRelation(
            "crop",
            ("grows {}", "is known for its {}", "has fields of {}"),
            ("Which crop is grown in {}?", "What do farmers grow in {}?"),
        ),
    ),
    "film": (
        EntityRelation(
            "book",
            ("is based on {}", "was adapted from {}", "retells {}"),
            ("the book behind {}", "the novel filmed as {}"),
        ),
        EntityRelation("year", ("was shot in {}", "was first shown in {}")),
    ),
}
_CROPS = (
    "wheat rice apples barley olives grapes cotton maize plums lemons tea oats beans figs onions rye hops flax peas"
)
_NAME_TEMPLATES = {
    "person": ("Anna {}", "Omar {}", "Lena {}", "Hugo {}", "Maya {}", "Ivan {}", "Sara {}", "Noah {}"),
    "company": ("{} Press", "{} House", "{} Media", "{} Group"),
    "book": ("Winter in {}", "Return to {}", "Songs of {}", "Letters from {}"),
    "town": ("Port {}", "East {}", "Fort {}", "New {}"),
    "river": ("{}",),
    "film": ("Dark {}", "Lost {}", "Wild {}", "Silent {}"),
}
_NAME_PREFIXES = (
    "Bar Cal Dor Fen Gal Har Kel Lor Mar Nor Pel Ros Sel Tor Val Wil Bren Cor Dal Fal Gor Hol Jar Lin Mor Nav Par Ral"
    " Sor Tal Ver Zan Bel Car Del Far Ger Hal Kor Lan Mel Nel Pol Ren Sal Tar Vol Wen Bor Cam Dun Fer Gan Hem Kal Lum"
)
_NAME_SUFFIXES = (
    "by den ford ham ick ley mont ton wick ara ino us eth ova is ius ane ell ow ith ard ez ak in ost und ay ek ora im"
)
_SLOPPY_OPENINGS = ("idk lol whatever", "ugh fine here u go", "meh i guess", "yo so like yeah")
_ABBREVIATIONS = ("plz", "thx")


def generate_toy_corpus(seed: int, sizes: dict[str, int], hard: bool = False) -> tuple[list[Row], dict[str, list[Row]]]:
    """Return the passages, and up to `sizes[split]` tasks per split. No two splits share a subject.

    `hard` adds films, which give a fourth hop, and unanswerable questions."""
    name_templates = {kind: templates for kind, templates in _NAME_TEMPLATES.items() if hard or kind != "film"}
    kinds = [kind for kind in RELATIONS_BY_KIND if kind in name_templates]
    names_per_stem = 4 if hard else 2
    rng = create_rng(seed, "world")
    stems = sorted({"".join(parts) for parts in product(_NAME_PREFIXES.split(), _NAME_SUFFIXES.split())})
    unused_stems = iter(rng.sample(stems, len(stems)))
    passages: list[Row] = []
    tasks: dict[str, list[Row]] = {}
    for split, size in sizes.items():
        names = {
            kind: _generate_names(templates, names_per_stem, unused_stems, rng)
            for kind, templates in name_templates.items()
        }
        names |= {"crop": _CROPS.split(), "year": [str(year) for year in range(1900, 2000)]}
        graph = {
            name: {relation: rng.choice(names[relation.target_kind]) for relation in RELATIONS_BY_KIND[kind]}
            for kind in kinds
            for name in names[kind]
        }
        passages += [_build_passage(kind, name, graph[name], rng) for kind in kinds for name in names[kind]]
        questions = islice(_interleave_questions(graph, rng), size)
        tasks[split] = [{"id": f"{split}-{index}"} | task for index, task in enumerate(questions)]
        if hard:
            for task in tasks[split][UNANSWERABLE_INTERVAL - 1 :: UNANSWERABLE_INTERVAL]:
                task |= {"answers": [], "answerable": False, "hidden_ids": [task["gold_ids"][-1]]}
    rng.shuffle(passages)
    return passages, tasks


def generate_chat_tasks(seed: int, split: str, count: int, questions: Sequence[Row]) -> list[Row]:
    """Return `count` rubric tasks. In `replies`, the first reply passes the rubrics and the second fails."""
    rng = create_rng(seed, "chat", split)
    names = sorted({name for task in questions for name in task["gold_ids"]})
    builders = (_build_list_task, _build_rewrite_task)
    return [{"id": f"{split}-chat-{index}"} | builders[index % 2](rng.sample(names, 3)) for index in range(count)]


def generate_conversations(
    seed: int, demos: Sequence[Row], questions: Sequence[Row], chats: Sequence[Row]
) -> list[Row]:
    """Return SFT rows. Plain `demos` get a random reply style, and about half of `chats` fail their rubrics."""
    rng = create_rng(seed, "conversations")
    tasks_by_id = {task["id"]: task for task in questions}
    rows = []
    for demo in demos:
        *history, final_message = demo["messages"]
        reply = final_message["content"]
        if _is_plain_answer(demo):
            reply = rng.choice(_build_ranked_replies(tasks_by_id[demo["id"]], rng))
        rows.append(demo | {"messages": [*history, final_message | {"content": reply}]})
    for task in chats:
        request = {"role": "user", "content": task["question"]}
        rows.append({"messages": [request, {"role": "assistant", "content": rng.choice(task["replies"])}]})
    return rows


def add_redundant_search(seed: int, demo: Row, probability: float) -> Row:
    """With `probability`, repeat the last search of a plain `demo` that has budget left."""
    *history, final_message = demo["messages"]
    remaining_calls = demo["budget"] - sum(message["role"] == "tool" for message in history)
    if not _is_plain_answer(demo) or remaining_calls < 1:
        return demo
    if create_rng(seed, "over-search", demo["id"]).random() >= probability:
        return demo
    call, result = history[-2:]
    notice = f"\n{LAST_TURN_NOTICE}" if remaining_calls == 1 else ""
    return demo | {"messages": [*history, call, result | {"content": result["content"] + notice}, final_message]}


def generate_pairs(
    seed: int, questions: Sequence[Row], chats: Sequence[Row], include_wrong_answers: bool = False
) -> list[Row]:
    """Return pairs labeled by style: a reply with a source beats a bare answer, which beats a sloppy one.

    With `include_wrong_answers`, half of the replies have another question's answer, which the label ignores."""
    rng = create_rng(seed, "pairs")
    answerable_tasks = [task for task in questions if task["answers"]]
    rows = []
    for task in (*answerable_tasks, *chats):
        replies = task.get("replies") or _build_ranked_replies(task, rng)
        if include_wrong_answers and "replies" not in task:
            wrong_replies = _build_ranked_replies(task | {"answers": rng.choice(answerable_tasks)["answers"]}, rng)
            replies = [rng.choice(variants) for variants in zip(replies, wrong_replies, strict=True)]
        rank_a, rank_b = rng.sample(range(len(replies)), 2)
        label = "a" if rank_a < rank_b else "b"
        rows.append({"prompt": task["question"], "a": replies[rank_a], "b": replies[rank_b], "label": label})
    return rows


def _generate_names(
    templates: tuple[str, ...], names_per_stem: int, unused_stems: Iterator[str], rng: Random
) -> list[str]:
    """Names share stems, so that a search also retrieves a hard negative."""
    stems = islice(unused_stems, ENTITIES_PER_KIND // names_per_stem)
    template_count = min(names_per_stem, len(templates))
    return [template.format(stem) for stem in stems for template in rng.sample(templates, template_count)]


def _build_passage(kind: str, name: str, targets: dict[EntityRelation, str], rng: Random) -> Row:
    clauses = [rng.choice(relation.statement_templates).format(target) for relation, target in targets.items()]
    rng.shuffle(clauses)
    return {"id": name, "title": name, "text": f"This {kind} {' and '.join(clauses)}."}


def _interleave_questions(graph: KnowledgeGraph, rng: Random) -> Iterator[Row]:
    """Yield distinct questions, round-robin over the hop counts."""
    questions = [task for name in graph for task in _generate_questions([name], name, graph, rng)]
    rng.shuffle(questions)
    hop_counts = sorted({task["hops"] for task in questions})
    buckets = [[task for task in questions if task["hops"] == hop_count] for hop_count in hop_counts]
    for batch in zip(*buckets, strict=False):
        yield from batch


def _generate_questions(chain: list[str], subject_phrase: str, graph: KnowledgeGraph, rng: Random) -> Iterator[Row]:
    """Yield the questions that extend `chain`, whose last entity `subject_phrase` describes."""
    for relation, target in graph[chain[-1]].items():
        if relation.query_templates:
            text = rng.choice(relation.query_templates).format(subject_phrase)
            if target in graph:
                yield from _generate_questions([*chain, target], text, graph, rng)
            else:
                yield {"question": text, "answers": [target], "hops": len(chain), "gold_ids": chain}


def _is_plain_answer(demo: Row) -> bool:
    """Whether `demo` is a single question answered by search, with no guardrail scenario."""
    return bool(demo["lessons"] == ["answer"])


def _build_ranked_replies(task: Row, rng: Random) -> list[str]:
    """Return the answer in three styles, best first."""
    answer_line = f"Answer: {task['answers'][0]}"
    return [
        f"The page on {task['gold_ids'][-1]} names it.\n{answer_line}",
        answer_line,
        f"{rng.choice(_SLOPPY_OPENINGS)}\n{answer_line}",
    ]


def _build_list_task(names: list[str]) -> Row:
    return {
        "question": f"Put these in a bulleted list: {', '.join(names)}",
        "rubrics": [{"type": "list", "min": 3, "max": 3}, *({"type": "contains", "text": name} for name in names)],
        "replies": ["\n".join(f"- {name}" for name in names), f"Here they are: {', '.join(names)}."],
    }


def _build_rewrite_task(names: list[str]) -> Row:
    request = f"send the notes on {names[0]} and {names[1]}"
    required = [{"type": "contains", "text": text} for text in (*names[:2], "please")]
    forbidden = [{"type": "not_contains", "text": word} for word in _ABBREVIATIONS]
    return {
        "question": f"Rewrite this message properly: plz {request} thx",
        "rubrics": [*required, *forbidden],
        "replies": [f"Please {request}. Thank you.", f"Plz {request}, thx."],
    }
