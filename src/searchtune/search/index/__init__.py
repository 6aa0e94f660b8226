"""The local BM25 and hybrid index."""
