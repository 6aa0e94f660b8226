"""Resolves benchmark names to their Hugging Face datasets."""

from pathlib import Path

from searchtune.utils.errors import InputError

_FLASHRAG = "hf:RUC-NLPIR/FlashRAG_datasets"
SEARCH_R1 = {
    "nq": f"{_FLASHRAG}:nq:test",
    "triviaqa": f"{_FLASHRAG}:triviaqa:test",
    "popqa": f"{_FLASHRAG}:popqa:test",
    "hotpotqa": f"{_FLASHRAG}:hotpotqa:dev",
    "2wiki": f"{_FLASHRAG}:2wikimultihopqa:dev",
    "musique": f"{_FLASHRAG}:musique:dev",
    "bamboogle": f"{_FLASHRAG}:bamboogle:test",
}
SOURCES = SEARCH_R1 | {
    "simpleqa": "hf:basicv8vc/SimpleQA",
    "simpleqa-verified": "hf:google/simpleqa-verified::eval",
    "frames": "hf:google/frames-benchmark::test",
    "gaia": "hf:gaia-benchmark/GAIA:2023_all:validation",
}
DOWNLOAD_HINTS = {
    "facts-open": "Facts Open is only on Kaggle. Download facts_open_filtered.csv from "
    "https://www.kaggle.com/datasets/deepmind/facts-search-public and pass that file as --tasks",
    "gaia": "GAIA is gated. Accept its terms at https://huggingface.co/datasets/gaia-benchmark/GAIA, then run "
    "`hf auth login`; or pass its validation metadata file as --tasks",
}


def expand_benchmark_group(source: str) -> list[str]:
    return list(SEARCH_R1) if _normalize_name(source) == "search-r1" else [source]


def resolve_benchmark_source(source: str) -> str:
    """An existing file takes precedence over a benchmark of the same name."""
    name = _normalize_name(source)
    if name in DOWNLOAD_HINTS and name not in SOURCES:
        raise InputError(DOWNLOAD_HINTS[name])
    if name and name not in SOURCES and not set(name) & set("./\\:") and not Path(source).exists():
        names = ", ".join(sorted({*SOURCES, *DOWNLOAD_HINTS, "search-r1"}))
        raise InputError(f"{source}: not a file, and not one of these benchmarks: {names}")
    return SOURCES.get(name, source)


def get_download_hint(source: str) -> str | None:
    """Return the instructions to show if downloading the benchmark `source` fails."""
    name = _normalize_name(source)
    return DOWNLOAD_HINTS.get(name, "If you have its file, pass it as --tasks") if name in SOURCES else None


def _normalize_name(source: str) -> str:
    """Return "" for an existing file."""
    return "" if Path(source).is_file() else source.strip().lower().replace("_", "-")
