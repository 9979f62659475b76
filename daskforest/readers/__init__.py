"""Read files, frames, arrays and Dask collections as batches of rows.

`source_factory.open_source` is the entry point. It opens a format-specific `table.Table`, resolves the requested
columns (`selection`), infers the types of text columns (`preparation` and the `text_*` modules), and returns a
`source.Source`, which yields the same `Batch` objects for every format.
"""
