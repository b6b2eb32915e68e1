from lab_fixtures import files, pixels, results, toy, write  # noqa: F401
