"""Write api.md from the docstrings. Run it after changing one: a test compares the two."""

import inspect
import re
from pathlib import Path

import wolfling as wf
from wolfling.optim.options import EngineOptions, SharedOptions

PAGE = Path(__file__).with_name("api.md")
CHAPTERS = {
    "Optimizers": r"optim\.(base|classic|adaptive|sensitive|frank_wolfe)",
    "Shared options": r"optim\.options|rules",
    "Sets": r"sets",
    "Compression": r"compress",
    "Memory and diagnosis": r"optim\.(backward|reports)",
}
METHODS = {
    wf.Optimizer: ["step", "load_state_dict", "backends"],
    wf.Ball: ["lmo", "project", "contains", "norm"],
}


def signature(item) -> str:
    if item in (wf.Optimizer, EngineOptions, SharedOptions):
        return ""
    parameters = inspect.signature(item).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"`{item.__name__}{inspect.Signature(bare)}`\n\n"


def markdown(docstring: str) -> str:
    """Turn sections such as `Args:` into lists. Other indented text stays a code block."""

    def section(match: re.Match) -> str:
        if match[1] == "Example":
            return f"Example:\n\n{match[2]}"
        body = re.sub(r"\n {8}", " ", match[2])
        body = re.sub(r"^    ([\w, ]+): ", r"- `\1`: ", body, flags=re.M)
        return f"{match[1]}:\n\n" + re.sub(r"^    ", "", body, flags=re.M)

    return re.sub(r"^(\w+):\n((?: {4}.*\n?)+)", section, docstring, flags=re.M)


def entry(item, title: str) -> str:
    return f"{title}\n\n{signature(item)}{markdown(inspect.getdoc(item))}\n"


def page() -> str:
    items = [*(getattr(wf, name) for name in wf.__all__), EngineOptions, SharedOptions]
    parts = ["# API reference\n\nGenerated from the docstrings by `docs/make_api.py`.\n"]
    for chapter, modules in CHAPTERS.items():
        parts.append(f"## {chapter}\n")
        for item in sorted(items, key=lambda item: (item not in METHODS, item.__name__.lower())):
            if re.match(rf"wolfling\.({modules})", item.__module__):
                parts.append(entry(item, f"### {item.__name__}"))
                for name in METHODS.get(item, []):
                    parts.append(entry(getattr(item, name), f"#### {item.__name__}.{name}"))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
