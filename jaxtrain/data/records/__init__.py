"""Reading JSONL, JSON, CSV, TSV and Parquet files, and recognising their fields."""
