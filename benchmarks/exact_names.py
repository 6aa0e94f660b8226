"""How often a function or setting of the PostgreSQL manual is shown in the top 3 results for its own name.

    apt-get install postgresql-doc-15
    python benchmarks/exact_names.py --index SCRATCH [--manual DIRECTORY] [--hybrid]

The names come from the manual's markup: the terms of the settings pages, and the signatures of the function tables.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from selectolax.lexbor import LexborHTMLParser

import searchtune

SELECTORS_BY_PAGE_PATTERN = {
    "runtime-config-*.html": 'dt[id^="GUC-"] code.varname',
    "functions-*.html": "p.func_signature code.function",
}


def find_defining_pages(manual_directory: Path) -> dict[str, set[str]]:
    """Map each name to the file names of the pages that define it."""
    pages_by_name = defaultdict(set)
    for pattern, selector in SELECTORS_BY_PAGE_PATTERN.items():
        for path in sorted(manual_directory.glob(pattern)):
            for node in LexborHTMLParser(path.read_text()).css(selector):
                if re.fullmatch(r"\w+", name := node.text().strip()):
                    pages_by_name[name].add(path.name)
    return pages_by_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manual", type=Path, default=Path("/usr/share/doc/postgresql-doc-15/html"))
    parser.add_argument("--index", type=Path, required=True)
    parser.add_argument("--hybrid", action="store_true")
    options = parser.parse_args()
    index = searchtune.index(options.manual, options.index, only=True, hybrid=options.hybrid)
    pages_by_name = find_defining_pages(options.manual)
    missed_names = {"the name is shown": [], "the name is shown from a page that defines it": []}
    for name, pages in pages_by_name.items():
        matching_pages = {
            Path(result.url.partition("#")[0]).name
            for result in searchtune.retrieve(name, index, results=3)
            if re.search(rf"\b{name}\b", f"{result.title}\n{result.text}", re.IGNORECASE)
        }
        for names, is_found in zip(missed_names.values(), (matching_pages, matching_pages & pages), strict=True):
            if not is_found:
                names.append(name)
    for criterion, names in missed_names.items():
        found_share = 1 - len(names) / len(pages_by_name)
        print(f"{found_share:.1%} of {len(pages_by_name)}: {criterion}; {len(names)} missed: {' '.join(names[:60])}")


if __name__ == "__main__":
    main()
