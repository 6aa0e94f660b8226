"""The relations that the rule-based writer supports. Each maps a subject to exactly one target entity."""

import re
from dataclasses import dataclass

from searchtune.data.synthesis.fact_extraction import (
    LOCATION_TYPES,
    ORGANIZATION_TYPES,
    SCHOOL_TYPES,
    Fact,
    ParsedPassage,
)

_CREATOR_TYPES = ORGANIZATION_TYPES | {"person"}
_PERSON_TYPES = frozenset({"person"})
_MUSIC_TYPES = ("album", "song", "single", "mixtape")
_BOOK_TYPES = ("novel", "book", "novella", "play", "poem", "story", "memoir")
_EDUCATION = r"educated|graduat|attended|studied|degree"
_MARRIAGE = r"marri|wife|husband|spouse|consort"
_AGENT_NOUNS = {
    "directed": "director",
    "written": "writer",
    "produced": "producer",
    "founded": "founder",
    "started": "founder",
    "owned": "owner",
    "operated": "operator",
    "published": "publisher",
    "composed": "composer",
    "created": "creator",
    "developed": "developer",
    "designed": "designer",
    "manufactured": "manufacturer",
    "built": "builder",
    "distributed": "distributor",
    "hosted": "host",
    "edited": "editor",
    "led": "leader",
    "managed": "manager",
    "maintained": "maintainer",
}


@dataclass(frozen=True)
class Relation:
    pattern: str
    """A regular expression for `Fact.verb_phrase`."""
    target_types: frozenset[str]
    template: str = ""
    """Describes the target, given the subject. Without a template, the relation can only be a question's last hop."""
    unique_pattern: str = ""
    """A regular expression that may match the subject's passage at most once. Defaults to the verb."""


_RELATIONS = (
    *(Relation(f"{verb} by", _CREATOR_TYPES, f"the {noun} of {{subject}}") for verb, noun in _AGENT_NOUNS.items()),
    Relation(
        r"(?:recorded|performed|released|acquired|established) by", _CREATOR_TYPES, "the {kind} that {verb} {subject}"
    ),
    Relation(r"by|work of", _CREATOR_TYPES, "the {maker} {subject}", r"\bby\b(?<!ed by)(?<!en by)"),
    Relation(r"(?:son|daughter|child) of", _PERSON_TYPES, "the {parent} of {subject}", r"\b(?:son|daughter|child) of"),
    Relation(r"(?:wife|husband) of|married(?: to)?", _PERSON_TYPES, "the spouse of {subject}", _MARRIAGE),
    Relation(r"born (?:in|at)|native of", LOCATION_TYPES, "the birthplace of {subject}", r"born (?:in|at) \D"),
    Relation(r"died in", LOCATION_TYPES, "the place of death of {subject}", r"died (?:in|at) \D"),
    Relation(r"buried (?:in|at)", LOCATION_TYPES, "the burial place of {subject}"),
    Relation(r"(?:comes )?from", LOCATION_TYPES, "the home {kind} of {subject}", r"\bfrom [A-Z]"),
    Relation(r"(?:located |situated |lies )?in", LOCATION_TYPES, "the {kind} that contains {subject}", r"^"),
    Relation(r"(?:based|headquartered|founded|formed|established) in", LOCATION_TYPES),
    Relation(r"educated at|graduated from|attended|studied at", SCHOOL_TYPES, unique_pattern=_EDUCATION),
    Relation(r"(?:subsidiary|division) of", ORGANIZATION_TYPES, "the parent {kind} of {subject}"),
    Relation(r"member of", ORGANIZATION_TYPES - SCHOOL_TYPES),
    Relation(r"tributary of", frozenset({"river"}), "the river that is fed by {subject}"),
    Relation(r"(?:suburb|capital|seat) of", LOCATION_TYPES),
    Relation(r"named (?:after|for)", _PERSON_TYPES, "the person who gave their name to {subject}"),
)


def match_relation(fact: Fact, subject: ParsedPassage) -> Relation | None:
    """Return the relation of `fact`, unless the passage suggests a second target, as in "directed by A and B"."""
    relation = next((relation for relation in _RELATIONS if re.fullmatch(relation.pattern, fact.verb_phrase)), None)
    if not relation or fact.is_date:
        return None
    if len(re.findall(relation.unique_pattern or rf"\b{fact.verb}\b", subject.passage.text)) > 1:
        return None
    if fact.verb and f"co-{fact.verb}" in fact.sentence:
        return None
    if fact.verb_phrase == "in" and subject.entity_type == "person":  # "an officer in", "a politician in"
        return None
    list_continuation = r",? (?:and|with)\b"
    if relation.target_types is not LOCATION_TYPES:
        list_continuation += r"|, (?!King|Queen|Duke|Count|Earl|Prince|\d)"
    if "{parent}" not in relation.template and re.match(list_continuation, fact.trailing_text):
        return None
    return relation


def infer_target_type(name: str, relation: Relation) -> str:
    """Infer the entity type of a `name` that has no passage from its words, or else from `relation`."""
    if types_in_name := relation.target_types.intersection(name.lower().split()) - {"city", "state", "town"}:
        return min(types_in_name)
    if "person" in relation.target_types:
        return "person"
    return "place" if relation.target_types is LOCATION_TYPES and "contains" not in relation.template else ""


def render_relation(
    subject: ParsedPassage, fact: Fact, relation: Relation, target: ParsedPassage, subject_text: str
) -> str:
    """Return a noun phrase such as "the director of `subject_text`", or an empty string if there is none."""
    parent = _infer_parent_noun(fact, target) if "{parent}" in relation.template else "parent"
    if not parent:
        return ""
    is_artist = target.entity_type == "person" and subject.entity_type in _MUSIC_TYPES
    target_type = "artist" if is_artist else target.entity_type
    maker = "author of" if subject.entity_type in _BOOK_TYPES else f"{target_type} behind"
    text = relation.template.format(subject=subject_text, kind=target_type, verb=fact.verb, parent=parent, maker=maker)
    return re.sub(r"^the person that", "the person who", text)


def _infer_parent_noun(fact: Fact, parent: ParsedPassage) -> str:
    """Return "father", "mother", or an empty string if titles and pronouns do not determine which."""
    has_male_title = re.match(r"(?:Sir|King|Prince|Duke|Count|Lord|Emperor) ", fact.value)
    if has_male_title or re.match(r",? and his ", fact.trailing_text):
        return "father"
    pronouns = {word.lower() for word in re.findall(r"(?i)\b(?:he|his|she|her)\b", parent.passage.text)[:2]}
    if not pronouns:
        return ""
    if pronouns <= {"he", "his"}:
        return "father"
    return "mother" if pronouns <= {"she", "her"} else ""
