# conda env create -f environment.yml, from the checkout. pyproject.toml holds the dependencies.
name: daskforest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - make
  - openjdk # for the PMML evaluator in the tests
  - pip
  - pip:
      - --editable .[dev]
