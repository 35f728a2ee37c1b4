"""One case again, for `orchestrate repro`: in this very process, or saved as a script."""
