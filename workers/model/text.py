"""Text from outside, made fit for the messages between processes and for the store."""

from msgspec import msgpack


def encodable(text: str) -> str:
    """Escapes lone surrogates, which UTF-8 lacks. A file name's stray bytes are read so."""
    return text.encode(errors="backslashreplace").decode()


def not_utf8(value: object) -> str | None:
    """The first text in a value that keeps it from being sent or stored."""
    try:
        msgpack.encode(value)
    except UnicodeEncodeError as error:
        return error.object
    return None


def abridged(text: str, limit: int) -> str:
    """Keeps both ends of a text that has more than `limit` characters."""
    if (extra := len(text) - limit) <= 0:
        return text
    return f"{text[: limit // 2]} ({extra:,} more characters) {text[-limit // 2 :]}"
