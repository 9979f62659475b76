"""The task graphs: ingest, planning, both growth phases and prediction."""
