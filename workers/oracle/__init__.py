"""Works out what a kernel should produce, and checks what it did produce, for every back end.

Before a launch, `generator` turns a `Case` into `CaseData`: inputs, references and bounds. After
it, `outputs` runs the checks, and `mismatch` words a failure. docs/verdicts.md has the rules.
"""
