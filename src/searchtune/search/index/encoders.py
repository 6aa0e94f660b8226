"""The embedding model and the cross-encoder reranker, loaded with sentence-transformers."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from searchtune.search.index.windows import split_windows
from searchtune.settings.index import IndexSettings
from searchtune.types import SearchResult
from searchtune.utils.errors import InputError
from searchtune.utils.plugins import import_optional_module

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BATCH_SIZE = 16
ACCELERATOR_BATCH_SIZE = 64
FUSION_CANDIDATE_COUNT = 100
_LINK_TARGET = re.compile(r"(?<=\])\([^\s()]+\)")


@lru_cache(maxsize=2)
def load_model(class_name: str, model_name: str) -> Any:
    """Never runs remote code, because an untrusted index can name any model."""
    sentence_transformers = import_optional_module("sentence_transformers", "hybrid")
    import torch
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    has_fast_bf16 = not torch.cuda.is_available() and torch.cpu.get_capabilities().get("avx512_bf16")
    model_kwargs = {"dtype": torch.bfloat16 if has_fast_bf16 else torch.float32, "use_safetensors": True}
    try:
        model = getattr(sentence_transformers, class_name)(
            model_name, trust_remote_code=False, model_kwargs=model_kwargs
        )
    except Exception as error:  # the libraries' exceptions have no common base class
        raise InputError(f"{model_name}: cannot be loaded ({' '.join(str(error).split())})") from None
    transformer = model.transformers_model
    architecture = type(transformer).__name__
    saved_architectures = transformer.config.architectures or [architecture]
    if architecture.endswith("Classification") and architecture not in saved_architectures:
        raise InputError(f"{model_name}: not a cross-encoder; its classification head would be randomly initialized")
    return model


def load_models(settings: IndexSettings) -> list[Any]:
    models = [load_model("SentenceTransformer", settings.embedder)] if settings.hybrid else []
    return [*models, load_model("CrossEncoder", settings.reranker)] if settings.rerank else models


def uses_accelerator(settings: IndexSettings) -> bool:
    """Whether the encoders, of which `settings` must enable at least one, run off the CPU."""
    return bool(load_models(settings)[0].device.type != "cpu")


def embed_texts(settings: IndexSettings, texts: list[str], *, is_query: bool = False) -> "NDArray[np.float32]":
    """Return normalized embeddings of shape [len(texts), dimensions]."""
    model = load_model("SentenceTransformer", settings.embedder)
    encode = model.encode_query if is_query else model.encode_document
    prefix = settings.query_prefix if is_query else settings.passage_prefix
    batch_size = BATCH_SIZE if model.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
    vectors: NDArray[np.float32] = encode(
        texts, prompt=prefix, batch_size=batch_size, normalize_embeddings=True, show_progress_bar=False
    )
    return vectors


def compute_rerank_scores(settings: IndexSettings, pairs: Sequence[tuple[str, str]]) -> list[float]:
    """Return the relevance of each (query, text) pair."""
    model = load_model("CrossEncoder", settings.reranker)
    batch_size = BATCH_SIZE // 4 if model.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
    # Raw logits, because a sigmoid saturates and ties the top scores.
    scores = model.predict(pairs, batch_size=batch_size, activation_fn=lambda logits: logits, show_progress_bar=False)
    return list(map(float, scores))


def format_passage(passage: SearchResult) -> str:
    return f"{passage.title}\n{passage.text}".strip()


def format_windows(passage: SearchResult) -> list[str]:
    """Return the texts to embed. Link targets and padding would fill the embedder's input and carry no meaning."""
    text = " ".join(_LINK_TARGET.sub("", passage.text).split())
    return [f"{passage.title}\n{window}".strip() for window in split_windows(text)]
