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
      - Overview: index.md
      - Tutorial: tutorial.md
      - Concepts: concepts.md
      - Choosing: choosing.md
  - Train:
      - SpectralFWAdaBound: fwadabound.md
      - Muon: muon.md
      - Training on a small device: small-device.md
      - Speed and memory: speed.md
      - Checkpoints and processes: distributed.md
      - Comparing optimizers: lab.md
  - Compress:
      - Pretrained models: pretrained.md
      - Sparsity: sparsity.md
      - Sparse layers: inference.md
      - Channels: channels.md
      - Prune, factorize and save: compression.md
      - Running without PyTorch: export.md
  - Theory:
      - The two papers: papers.md
      - Online learning: online.md
  - Reference:
      - reference/optimizers.md
      - reference/sets.md
      - reference/compression.md
      - reference/export.md
      - reference/lab.md
  - Results:
      - Training sooner: results/muon.md
      - Memory in fine-tuning: results/memory.md
      - Pretrained models: results/pretrained.md
      - Sparsity: results/sparsity.md
      - Sparse layers: results/inference.md
      - Channels: results/channels.md
      - Compression: results/compression.md
      - Export: results/export.md
      - Step time and memory: results/speed.md
      - The papers' claims: results/papers.md
  - Project:
      - Troubleshooting: troubleshooting.md
      - Machines: machines.md
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Changelog: changelog.md
