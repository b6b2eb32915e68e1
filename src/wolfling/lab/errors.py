"""The error that the command line prints without a traceback."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message says what to change."""
