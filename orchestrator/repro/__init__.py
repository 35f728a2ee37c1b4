"""`orchestrate repro`: `subject` finds the case in the store, and `replay` runs it here."""
