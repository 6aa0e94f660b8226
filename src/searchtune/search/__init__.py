"""Search backends: the `Search` protocol, document ingestion, the local index and remote providers."""
