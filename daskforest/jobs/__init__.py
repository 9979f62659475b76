"""Job files: YAML files that list commands as steps. docs/jobs.md describes the format.

`yaml_document` parses a file, `schema` and `steps` define its keys, `loader` validates the job as a whole, `executor`
runs it, and `run_record` records what was done, so that a later attempt can skip it.
"""
