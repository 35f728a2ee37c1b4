"""`orchestrate schema`: the JSON Schema of suite files."""


def schema() -> None:
    """Print the JSON Schema of suite files, for editors."""
    from orchestrator.suite.schema import schema_text

    print(schema_text(), end="")
