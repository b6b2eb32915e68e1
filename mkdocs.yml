site_name: wolfling
site_description: PyTorch optimizers that train sooner and give smaller, faster models
use_directory_urls: false  # So that the built manual opens from disk.
exclude_docs: scripts/
hooks: [docs/scripts/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    primary: blue grey

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - Start:
      - wolfling: index.md
      - Concepts: concepts.md
  - Guides:
      - choosing.md
