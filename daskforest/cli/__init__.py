"""The command line: the only layer that prints or exits.

`main` declares the commands, `daskforest.jobs` runs job files, `commands` implements each command, and the remaining
modules are helpers. Each of these four imports only from those that follow it.
"""
