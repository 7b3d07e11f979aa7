# `make site` copies the pages to build/pages, so that their links hold here as in the repository.
site_name: twinrun
docs_dir: build/pages
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false # it would load from another host
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - Your job: docs/recipes.md
  - Guides:
      - docs/cases.md
      - docs/graphs.md
      - docs/scripts.md
      - docs/ranks.md
      - docs/language-models.md
      - docs/engines.md
      - docs/ports.md
      - docs/operators.md
      - docs/testing.md
      - docs/diff.md
  - Frameworks:
      - docs/jax.md
      - docs/paddle.md
      - docs/nnabla.md
  - Reference:
      - docs/method.md
      - docs/codes.md
      - docs/variants.md
      - docs/cli.md
      - docs/reports.md
      - docs/traces.md
      - docs/support.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - The project:
      - ARCHITECTURE.md
      - CONTRIBUTING.md
      - benchmarks/corpus/README.md
      - tests/standin/README.md
