"""The in-process inference engine: a scheduler without tensors, a model runner and a paged KV cache."""
