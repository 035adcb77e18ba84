"""The error for input that cannot be used."""

from .secrets import without_credentials


class InputError(ValueError):
    """A path, file or option is unusable. The message is one line that names it and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))
