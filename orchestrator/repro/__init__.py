"""`orchestrate repro`: finds a case in the store, and runs it again in this process."""
