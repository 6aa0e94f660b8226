"""Reading preference pairs in all supported layouts and file formats."""

import csv
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchtune import InputError
from searchtune.data.pairs import read_pairs, serialize_pair
from searchtune.types import Pair
from searchtune.utils.conversation_log import open_conversation_log
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.markers import needs_shared
from tests.support.paths import SHARED

PROMPT = [{"role": "user", "content": "Why?"}]
GOOD_REPLY = [{"role": "assistant", "content": "So, there."}]
BAD_REPLY = [{"role": "assistant", "content": "No"}]
NATIVE_ROW = {"prompt": "Why?", "a": "So, there.", "b": "No", "label": "a"}


def write_table(path, rows, delimiter=","):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    "row",
    [
        NATIVE_ROW,
        {"Question": "Why?", "Response A": "So, there.", "Response B": "No", "Winner": "Model A"},
        {"prompt": "Why?", "chosen": "So, there.", "rejected": "No"},
        {"prompt": PROMPT, "chosen": GOOD_REPLY, "rejected": BAD_REPLY},
        {
            "prompt": "Why?",
            "chosen": PROMPT + GOOD_REPLY,
            "rejected": PROMPT + BAD_REPLY,
            "messages": PROMPT + GOOD_REPLY,
        },
        {"chosen": "\n\nHuman: Why?\n\nAssistant: So, there.", "rejected": "\n\nHuman: Why?\n\nAssistant: No"},
        {"conversation_a": PROMPT + GOOD_REPLY, "conversation_b": PROMPT + BAD_REPLY, "winner": "model_a"},
        {"prompt": '["Why?"]', "response_a": '["So, there."]', "response_b": '["No"]', "winner_model_a": 1},
        {"question": "Why?", "prediction 1": "So, there.", "prediction 2": "No", "preference": [1], "gold": "x"},
    ],
)
def test_layouts_parse_to_same_pair_in_all_file_formats(tmp_path, row):
    (tmp_path / "p.json").write_text(json.dumps([row], indent=1))
    tables = [
        write_table(tmp_path / name, [row], delimiter)
        for name, delimiter in (("c.csv", ","), ("s.CSV", ";"), ("t.tsv", "\t"))
    ]
    for path in (write_rows(tmp_path / "p.jsonl", [row]), tmp_path / "p.json", *tables):
        assert read_pairs(path, require_labels=True) == [Pair(PROMPT, "So, there.", "No", "a")]


def test_multi_turn_vote_preserves_all_turns(tmp_path):
    row = {
        "conversation_a": (PROMPT + GOOD_REPLY) * 2,
        "conversation_b": (PROMPT + BAD_REPLY) * 2,
        "winner": "tie (bothbad)",
        "n": 1,
    }
    [pair] = read_pairs(write_rows(tmp_path / "p.jsonl", [row]), require_labels=True)
    assert pair.messages == PROMPT
    assert pair.b == "No\n\nUser: Why?\n\nAssistant: No"
    assert (pair.label, pair.extra) == ("tie", {"n": 1})


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"label": 1}, "must be a, b or tie"),
        ({"label": ""}, "needs a `label`"),
        ({"b": ""}, "two replies"),
        ({"prompt": ""}, "needs a `prompt`"),
        ({"a": PROMPT + GOOD_REPLY, "b": [{"role": "user", "content": "How?"}, *BAD_REPLY]}, "same user message"),
    ],
)
def test_invalid_pair_error_includes_line_number(tmp_path, overrides, expected_error):
    with pytest.raises(InputError, match=f"p.csv, line 4: .*{expected_error}"):
        read_pairs(
            write_table(tmp_path / "p.csv", [NATIVE_ROW | {"a": "two\nlines"}, NATIVE_ROW | overrides]),
            require_labels=True,
        )


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b"prompt,a,b\nWhy?,So, there.,No\n", "line 2: more cells"),
        (b'prompt,a,b\nWhy?,"So,No\nHow?,x,y\n', "line 2: not a valid table"),
        (b"prompt,a,b\nWhy?,caf\xe9,No\n", "line 2: not valid UTF-8"),
        (b"prompt,a,a\nWhy?,x,y\n", "line 1: two columns"),
    ],
)
def test_malformed_csv_raises_input_error(tmp_path, data, expected_error):
    (tmp_path / "p.csv").write_bytes(data)
    with pytest.raises(InputError, match=expected_error):
        read_pairs(tmp_path / "p.csv", require_labels=False)


cell_texts = st.text("ab ,;\"'\n\t[]é{", min_size=1, max_size=12).map(lambda text: f"x{text}x")


@given(cell_texts, cell_texts, cell_texts, st.sampled_from(["a", "b", "tie", None]), st.sampled_from(",;\t"))
def test_pair_round_trips_through_csv(tmp_path_factory, prompt, a, b, label, delimiter):
    pair = Pair([{"role": "user", "content": prompt}], a, b, label)
    path = write_table(tmp_path_factory.getbasetemp() / "pairs.csv", [serialize_pair(pair)], delimiter)
    assert read_pairs(path, require_labels=False) == [pair]


@needs_shared
def test_qa_feedback_dataset_has_expected_pair_counts():
    pairs = read_pairs(SHARED / "preference" / "qa_feedback_dev.json", require_labels=True)
    assert (len(pairs), Counter(pair.label for pair in pairs)["tie"]) == (3000, 384)


def test_conversation_log_pairs_opposite_ratings_of_identical_messages(tmp_path, caplog):
    other_prompt = [{"role": "user", "content": "How?"}]
    entries = [
        (PROMPT, "Good", ["down", "up"]),
        (PROMPT, "Bad", ["down"]),
        (PROMPT, "Worse", ["down"]),
        (PROMPT, "Unrated", []),
        (PROMPT, "Disputed", ["up"]),
        (PROMPT, "Disputed", ["down"]),
        (PROMPT, "", ["down"]),
        (other_prompt, "Alone", ["up"]),
    ]
    with open_conversation_log(tmp_path / "log.jsonl", key="") as log:
        log.append_feedback("in a rotated file", "up", "")
        for number, (messages, response, ratings) in enumerate(entries):
            log.append_conversation(str(number), messages, response, [])
            for rating in ratings:
                log.append_feedback(str(number), rating, "")
    assert run_cli("data", "pairs", tmp_path / "log.jsonl", "--out", tmp_path / "pairs.jsonl") == 0
    assert read_jsonl(tmp_path / "pairs.jsonl") == [NATIVE_ROW | {"a": "Good", "b": text} for text in ("Bad", "Worse")]
    assert "3 up-rated, 4 down-rated and 1 unrated" in caplog.text

    rows = read_jsonl(tmp_path / "log.jsonl")
    for changed_rows, message in (
        (rows[:4], "no pairs; the log has 1 up-rated, 0 down-rated"),
        ([rows[0] | {"rating": 5}], "line 1: `rating` must be up or down"),
        ([rows[1] | {"format_version": 2}], "upgrade searchtune"),
    ):
        with pytest.raises(InputError, match=message):
            read_pairs(write_rows(tmp_path / "changed.jsonl", changed_rows), require_labels=True)
