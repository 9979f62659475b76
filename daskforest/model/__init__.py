"""Fitted models: the `Model` interface, tree ensembles as flat arrays with a schema, and their saved format."""
