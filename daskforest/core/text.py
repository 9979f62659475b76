"""Safe display of text that comes from users' files."""


def escape_unprintable(text: str) -> str:
    """Replace invisible characters and terminal control characters by their Python escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
