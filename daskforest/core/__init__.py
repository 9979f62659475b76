"""Definitions that every layer shares: layouts, parameters, the schema, errors and compile options."""
