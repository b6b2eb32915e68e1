"""MkDocs hooks that bring the README, and the files that pages link to, into the built manual.

The pages link to each other and to the repository by relative paths, so that they also read well
as plain files.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#]+")
_OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files, config):
    """Add a page for the README, the changelog and each source file that a page links to."""
    texts = {path: (ROOT / path).read_text("utf-8") for path in _OUTSIDE}
    texts |= {f"docs/{f.src_uri}": f.content_string for f in files.documentation_pages()}
    for path in _OUTSIDE:
        files.append(File.generated(config, _page(path), content=texts[path]))
    targets = {_target(path, link) for path, text in texts.items() for link in _LINK.findall(text)}
    for path in sorted(targets - texts.keys()):
        if _page(path).startswith("source/"):
            code = (ROOT / path).read_text("utf-8")
            content = f"# {path}\n\n````{Path(path).suffix[1:]}\n{code}````\n"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _page(path), content=content, inclusion=hidden))
    return files


def on_page_markdown(markdown, page, **_):
    """Point each link at where its target lies in the manual."""
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    path = {page: path for path, page in _OUTSIDE.items()}.get(uri, f"docs/{uri}")
    folder = posixpath.dirname(uri) or "."
    return _LINK.sub(lambda m: posixpath.relpath(_page(_target(path, m[0])), folder), markdown)


def _target(path, link):
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def _page(path):
    """Return where a file of the repository lies in the manual."""
    if path.startswith("docs/") and not path.startswith("docs/scripts/"):
        return path.removeprefix("docs/")
    return _OUTSIDE.get(path, f"source/{path}.md")
