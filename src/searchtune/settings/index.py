"""Settings of an index."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from searchtune.settings.base import ONE_OR_MANY, PathOrHubId, Settings

Language = Literal[
    "arabic", "danish", "dutch", "english", "finnish", "french", "german", "greek", "hungarian", "italian",
    "norwegian", "portuguese", "romanian", "russian", "spanish", "swedish", "tamil", "turkish",
]  # fmt: skip


class IndexSettings(Settings):
    """Saved with the index, and used as its defaults afterwards."""

    exclude: Annotated[list[str], ONE_OR_MANY] = []
    """Patterns of files and directories to exclude, such as `drafts` or `api/*.html`."""
    base_url: str | None = None
    """The URL at which the indexed directory is published. It turns the `url` of document passages into links."""
    passage_tokens: Annotated[int, Field(ge=32, le=8192)] = 200
    """Chunk size in estimated tokens. A table row stays one passage."""
    language: Language = "english"
    """The stemmer's language. Text in any language is searchable with any stemmer."""
    hybrid: bool = False
    """Combine embedding search with BM25. Setting `embedder` enables it."""
    embedder: PathOrHubId = "sentence-transformers/all-MiniLM-L6-v2"
    """A sentence-transformers model: a hub id or a directory."""
    query_prefix: str | None = None
    """The embedder's query prefix; E5 needs "query: ". Unset: the model's prompt."""
    passage_prefix: str | None = None
    """The embedder's passage prefix; E5 needs "passage: ". Unset: the model's prompt."""
    embedding_weight: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The embeddings' weight in the hybrid score. BM25 has the remainder."""
    rerank: bool = False
    """Rerank the top results with a cross-encoder. Setting `reranker` enables it."""
    reranker: PathOrHubId = "cross-encoder/ms-marco-MiniLM-L6-v2"
    """A cross-encoder: a hub id or a directory."""
    rerank_depth: Annotated[int, Field(ge=2, le=1000)] = 20
    """Results to rerank per search."""

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, base_url: str | None) -> str | None:
        if base_url and not re.fullmatch(r"(https?://[^\s/@?#]+|file://)(/[^\s?#]*)?", base_url):
            raise ValueError("expected an http, https or file URL without a password, query, fragment or space")
        return base_url

    @model_validator(mode="before")
    @classmethod
    def _enable_named_models(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        flags_by_model = {"embedder": "hybrid", "reranker": "rerank"}
        return {flag: True for model, flag in flags_by_model.items() if model in values} | values
