"""Run a scripted episode through every chat template that trl ships, with thinking off and on.

    python -m benchmarks.chat_templates
    python -m benchmarks.chat_templates gptoss gemma4
    python -m benchmarks.chat_templates --tokenizer HuggingFaceTB/SmolLM3-3B    # a released tokenizer and its template

tests/support/template_episodes.py defines the checks, and tests/support/chat_templates.py builds the tokenizers.
"""

import argparse
from collections import Counter
from functools import partial

from transformers import AutoTokenizer

from searchtune.models.chat.renderer import ChatRenderer
from searchtune.utils.errors import InputError
from tests.support import template_episodes as checks
from tests.support.chat_templates import TEMPLATE_NAMES


def load_released_renderer(name, thinking):
    return ChatRenderer(AutoTokenizer.from_pretrained(name), thinking)


def check_template(make_renderer):
    """Return the labels of a template that passes every check."""
    labels = ["pass"]
    for thinking in (False, True):
        chat = make_renderer(thinking)
        if checks.check_episode(chat, thinking):
            labels.append(f"equals its rendering with thinking {'on' if thinking else 'off'}")
        checks.check_forced_answer(chat, thinking)
        checks.check_partial_turns(chat, thinking)
    checks.check_escaping(chat)
    checks.check_call_variants(chat)
    checks.check_follow_up(chat)
    syntax = "added" if "To use one, write:" in chat.template.source else "native"
    return [*labels, f"{syntax} syntax", f"{chat.tool_call_format} parser"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=TEMPLATE_NAMES)
    parser.add_argument("--tokenizer", action="append", help="a hub name or directory, instead of trl's templates")
    arguments = parser.parse_args()
    make_renderer = load_released_renderer if arguments.tokenizer else checks.make_template_renderer
    names = arguments.tokenizer or arguments.names

    label_counts = Counter()
    for name in names:
        try:
            labels = check_template(partial(make_renderer, name))
        except (AssertionError, InputError) as error:
            labels = [f"{'refused' if isinstance(error, InputError) else 'failed'}: {error}"]
        label_counts.update(labels)
        print(f"{name:27} {'; '.join(labels)}", flush=True)
    print()
    for label, count in label_counts.most_common():
        print(f"{count:4} of {len(names)}  {label}")


if __name__ == "__main__":
    main()
