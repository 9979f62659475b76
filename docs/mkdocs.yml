# `make docs` builds this from the repository root, to which all paths here are relative. It passes this file on
# standard input, because MkDocs rejects the path of a configuration file that is inside docs_dir.
site_name: daskforest
site_description: Random forests and boosted trees on tables of any size
docs_dir: docs
site_dir: build/site
exclude_docs: |
  /mkdocs.yml
  /runtime_docstrings.py
  __pycache__/
use_directory_urls: false # links then work without a web server

# The site must load nothing from other hosts. Web fonts, repo_url and Mermaid diagrams would each make a request.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/runtime_docstrings.py]
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - Installation: installation.md
      - Tutorial: tutorial.md
      - Example data: example-data.md
      - Choosing a learner: learners.md
  - How-to guides:
      - Imbalanced classes: how-to/imbalanced-classes.md
      - Large data: how-to/large-data.md
      - Clusters: how-to/clusters.md
      - Coming from scikit-learn: how-to/from-scikit-learn.md
      - Coming from LightGBM: how-to/from-lightgbm.md
      - Troubleshooting: troubleshooting.md
  - User guide:
      - Python: python.md
      - Command line: command-line.md
      - Tables: tables.md
      - Files and Delta tables: files.md
      - Parameter search: search.md
      - Explaining a model: explaining.md
      - Serving a model: serving.md
      - Memory and clusters: running.md
      - GPUs: gpu.md
      - Jobs: jobs.md
  - Learners:
      - Gradient boosting: boosting.md
      - Random rotations: rotations.md
      - Local experts: experts.md
      - Evolved trees: evolved.md
  - API reference:
      - Overview: api/index.md
      - Forests: api/forests.md
      - Decision trees: api/trees.md
      - Gradient boosting: api/boosting.md
      - Random rotations: api/rotations.md
      - Local experts: api/experts.md
      - Evolved trees: api/evolved.md
      - Parameter search: api/search.md
      - Any registered learner: api/generic.md
      - Data and saved models: api/data.md
      - Errors: api/errors.md
  - Internals:
      - Performance: performance.md
      - Scaling: scaling.md
      - Formats: formats.md
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Changelog: changelog.md
