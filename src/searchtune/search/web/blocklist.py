"""URL patterns whose results and pages are hidden from the policy."""

import posixpath
import re
from collections.abc import Iterable
from urllib.parse import unquote

_DATASET_HOSTS = """
    huggingface.co/datasets huggingface.co/api/datasets huggingface.co/spaces datasets-server.huggingface.co
    hf.co hf.space hf-mirror.com modelscope.cn/datasets opendatalab.com paperswithcode.com/dataset
    kaggle.com/datasets kaggle.com/benchmarks kaggle.com/code openaipublic.blob.core.windows.net
    tensorflow.org/datasets ai.google.com/research/naturalquestions
"""
# Matched anywhere in a URL, to catch the mirrors, forks and papers that quote answers.
_BENCHMARK_NAMES = """
    simpleqa simple_qa simple-evals browsecomp browse_comp hotpotqa hotpot_qa triviaqa trivia_qa popqa 2wikimultihop
    bamboogle sealqa webwalkerqa flashrag frames-benchmark gaia-benchmark facts-search nq_open nq-open
    stonybrooknlp/musique google-research-datasets/natural-questions ofirpress/self-ask
"""
BENCHMARK_SOURCES = (*_DATASET_HOSTS.split(), *(f"*{name}*" for name in _BENCHMARK_NAMES.split()))
_URL_PARTS = re.compile(r"(?:[a-z]+://)?(?:[^/?]*@)?([^/?]*?)\.?(?::\d*)?(/[^?]*)?(\?.*)?", re.DOTALL)
_MAX_URL_CHARS = 2048


class BlockList:
    def __init__(self, sources: Iterable[str]) -> None:
        normalized_sources = (
            _normalize_url(source).removeprefix("*.").removeprefix("www.").lstrip(".") for source in sources
        )
        self._patterns = [re.compile(_translate_to_regex(source)) for source in normalized_sources]

    def __contains__(self, url: str) -> bool:
        # An archive's URL embeds the URL of the archived page.
        nested_urls = [_normalize_url(part) for part in re.split(r"(?i)https?://", unquote(url[:_MAX_URL_CHARS]))]
        return any(pattern.search(nested_url) for nested_url in nested_urls for pattern in self._patterns)


def _translate_to_regex(source: str) -> str:
    start = "" if source.startswith("*") else r"^(?:[^/?]*\.)?"
    end = "" if source.endswith("*") else r"(?:[/?&]|$)"
    return start + ".*".join(map(re.escape, source.strip("*").split("*"))) + end


def _normalize_url(url: str) -> str:
    """Return the host, path and query in canonical form, so that equivalent URLs compare equal."""
    parts = _URL_PARTS.fullmatch(unquote(url.partition("#")[0]).strip().lower())
    assert parts
    host, path, query = parts.groups("")
    if not host.isascii():
        host = ".".join(
            label if label.isascii() else f"xn--{label.encode('punycode').decode()}" for label in host.split(".")
        )
    return host + posixpath.normpath(f"/{path.lstrip('/')}").rstrip("/") + query
