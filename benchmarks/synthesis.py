"""Time the built-in question writer, count the questions that `data demos` can demonstrate, and print a sample."""

import argparse
import tempfile
import time
from pathlib import Path
from random import Random

import searchtune
from searchtune.commands.synth import synth
from searchtune.search.index.manifest import MANIFEST_FILE
from searchtune.utils.files import read_log
from searchtune.utils.funnel import format_titled_funnel

PROSE_AGENT = {"results": 3, "result_template": "[{rank}] {title}: {text}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", type=Path, help="a file or directory to index, or an index")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--style", choices=["trivia", "documentation"], default="trivia")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, default=0, help="print this many questions, with their evidence")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        index, tasks = Path(directory, "index"), Path(directory, "tasks.jsonl")
        if (arguments.passages / MANIFEST_FILE).exists():
            index = arguments.passages
        else:
            searchtune.index(arguments.passages, index)
        is_trivia = arguments.style == "trivia"
        agent = {} if is_trivia else PROSE_AGENT
        start_time = time.process_time()
        settings = {"count": arguments.count, "seed": arguments.seed, "style": arguments.style, "fill": not is_trivia}
        summary = synth(index, tasks, test_share=0, formats={"share": 0}, agent=agent, **settings)
        print(f"{summary['kinds']} in {time.process_time() - start_time:.0f} CPU s")
        for kind, funnel in summary["funnels"].items():
            print(format_titled_funnel(kind, funnel))
        for number, row in enumerate(Random(arguments.seed).sample(read_log(tasks), arguments.sample), 1):
            print(f"{number}. {row['question']} {row['answers']}")
            for link in row["chain"]:
                print(f"   {link['entity']}: {link['quote']}")
        style = "answer_line" if is_trivia else "prose"
        print(
            "Demonstrations:", searchtune.demos(tasks, index, Path(directory, "demos.jsonl"), style=style, agent=agent)
        )


if __name__ == "__main__":
    main()
