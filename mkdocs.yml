site_name: jaxaclnn
# The root, so that a link reads the same in the repository and on the site.
docs_dir: .
site_dir: site
use_directory_urls: false # so that the site opens from the disk
exclude_docs: |
  *
  !/*.md
  !/docs/*
  !/notebooks/*.*
  !/jaxaclnn/models/generation.py
  !/jaxaclnn/models/decoder.py
  !/tests/distributed/worker.py
  !/assets/**
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: README.md
  - Operators:
      - docs/attention.md
      - docs/serving.md
      - docs/grouped-matmul.md
      - docs/weights.md
      - docs/mxfp8.md
      - docs/exchange.md
  - Models:
      - docs/models.md
      - docs/recipes.md
      - docs/sharding.md
      - docs/training.md
      - docs/demo.md
      - notebooks/README.md
  - Hardware:
      - docs/backends.md
      - docs/trials.md
      - docs/cpu.md
      - docs/ascend.md
      - docs/aclnn.md
      - docs/benchmarks.md
  - docs/api.md
  - CHANGELOG.md
  - For contributors:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/kernels.md

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [docs/site.css]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            show_signature_annotations: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
