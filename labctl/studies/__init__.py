"""The questions that labctl answers. Each study is one class: its options, how it runs, and what it reports.

`study_table.py` lists them. Nothing is imported here, so that a command loads only its own study.
"""
