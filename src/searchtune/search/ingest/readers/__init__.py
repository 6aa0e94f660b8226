"""One reader per file format. Each maps the bytes of a file to a `Document`."""
