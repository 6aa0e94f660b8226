"""Reading rows from JSON, CSV, TSV, Parquet, workbooks and hub datasets."""
