"""Text from outside, made fit for the messages between processes and for the store."""


def encodable(text: str) -> str:
    """Escapes lone surrogates, which UTF-8 lacks. A file name's stray bytes are read so."""
    return text.encode(errors="backslashreplace").decode()


def abridged(text: str, limit: int) -> str:
    """Keeps both ends of a text that has more than `limit` characters."""
    if (extra := len(text) - limit) <= 0:
        return text
    return f"{text[: limit // 2]} ({extra:,} more characters) {text[-limit // 2 :]}"
