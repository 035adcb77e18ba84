"""The error for input that cannot be used."""


class InputError(ValueError):
    """A path, file or option is unusable. The message is one line that names it and the cause."""
