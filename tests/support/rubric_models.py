"""A `FakeEndpoint` script that acts as the writer, reviewer, judge and policy of `data rubrics`."""

from tests.support.fake_endpoint import get_judge_input, judge_by_substring, make_error

CORRECTION_PROMPT = "Correct this message: Plz can u send more man power & tools to the site"
CORRECTED_REPLY = "Please can you send more manpower and tools to the site?"


def is_research_request(body):
    return body["messages"][0]["content"].startswith("You research")


def build_draft(rubric_type, value="", statement="So.", basis="user", **counts):
    return {
        "basis": basis,
        "statement": statement,
        "type": rubric_type,
        "value": value,
        "min": None,
        "max": None,
    } | counts


ARTICLE_DRAFTS = [
    build_draft("judge", statement="Asks for tools", basis="reference"),
    build_draft("language", "English"),
    build_draft("contains", "manpower"),
    build_draft("not_contains", "Plz"),
    build_draft("pattern", r"[.?]$"),
]


class FakeRubricModels:
    """The policy returns `replies(prompt)` in order. While `outage` is set, the judge fails on replies with OUTAGE."""

    def __init__(
        self,
        drafts=ARTICLE_DRAFTS,
        references=(CORRECTED_REPLY,),
        replies=lambda prompt: [CORRECTED_REPLY, "No."] * 2,
        overridden=(),
    ):
        self.drafts = drafts
        self.references = references
        self.replies = replies
        self.overridden = list(overridden)
        self.seeds_by_prompt = {}
        self.outage = True

    def __call__(self, body):
        if is_research_request(body):
            return "This needs no documents."
        if "tools" in body:
            prompt = body["messages"][-1]["content"]
            seeds = self.seeds_by_prompt.setdefault(prompt, [])
            seeds.append(body["seed"])
            return self.replies(prompt)[seeds.index(body["seed"])]
        data = get_judge_input(body)
        if "rubric" in data:
            return make_error(500) if self.outage and "OUTAGE" in data["response"] else judge_by_substring(body)
        if "rubrics" in data:
            criteria = ("atomic", "objective", "necessary")
            return {
                "reviews": [
                    {"number": rubric["number"], "reason": "."}
                    | {criterion: criterion not in rubric["statement"] for criterion in criteria}
                    for rubric in data["rubrics"]
                    if "skipped" not in rubric["statement"]
                ]
            }
        if "reference" in data:
            return {"overridden": self.overridden, "rubrics": self.drafts}
        return {"response": self.references[-1 if "draft" in data else 0]}
