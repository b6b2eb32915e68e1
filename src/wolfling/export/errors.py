"""What goes wrong in an export."""


class ExportError(ValueError):
    """A model cannot be exported. Nothing has been written."""


class Unsupported(Exception):
    """An operation cannot be compiled in this form. The text continues its name, if it is given."""
