"""The entry point of `wolfling` and `python -m wolfling`."""

import sys


def main() -> None:
    """Run the command line, which needs the `lab` extra."""
    try:
        from wolfling.cli import app
        from wolfling.lab.errors import InputError
    except ModuleNotFoundError as error:
        sys.exit(
            f"wolfling: the command needs the 'lab' extra ({error.name} is missing). "
            'In a clone of the project, run: pip install ".[lab]"'
        )
    try:
        app(prog_name="wolfling")
    except InputError as error:
        sys.exit(f"wolfling: {error}")


if __name__ == "__main__":
    main()
