"""Presents results, the end of a case's life: on the terminal, and as report files.

A report is a `Listener` of a live or stored run's events, and knows nothing of how cases run.
`tally` counts and groups them; `details` and `overview` word them for every format.
"""
