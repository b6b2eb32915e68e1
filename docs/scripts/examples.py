"""A Griffe extension that shows a docstring's "Example:" as code, as it does "Examples:"."""

import griffe


class SingularExample(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
