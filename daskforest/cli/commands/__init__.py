"""The implementations of the commands. `cli.main` imports one only when it runs, which keeps start-up short.

Job steps call the same `run_*` functions, and pass the job's `Runner` as `execution`.
"""
