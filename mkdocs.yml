site_name: streamtok
site_description: Stream token shards from disk or object storage into language-model training.

theme:
  name: material
  font: false
  features: [content.code.copy]

nav:
  - Start: index.md
  - Guides:
      - Pre-training: pre-training.md
      - Fine-tuning: fine-tuning.md
  - Data:
      - Tokenizing text: tokenizing.md
      - Opening token files: formats.md
      - Writing and checking a corpus: writing.md
      - Storage: storage.md
      - Rows: rows.md
      - Choosing data: mixtures.md
  - Training:
      - Order and resume: order.md
      - Ranks and devices: distributed.md
      - Trainers: trainers.md
      - Failures: failures.md
      - Performance: performance.md
  - API reference: api.md
  - Architecture: architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_options: { warn_missing_types: false }
