# The manual as a site. `make docs` builds it with Zensical, which reads MkDocs' format.
site_name: lit_rl
site_dir: build/site

theme:
  name: material
  font: false  # The default fonts would be fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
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
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 2
            inherited_members: [generate, save_pretrained]
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - guide/first-run.md
      - guide/checking.md
      - guide/maths-and-code.md
      - guide/environments.md
      - guide/agent.md
      - guide/rlhf.md
      - guide/images.md
      - guide/warm-start.md
      - guide/gpus.md
      - guide/bucket.md
      - guide/comparing.md
      - guide/lightning.md
  - Reference:
      - reference/cli.md
      - reference/runs.md
      - reference/checkpoints.md
      - reference/metrics.md
      - reference/data.md
      - reference/rewards.md
      - reference/environments.md
      - reference/agents.md
      - reference/turns.md
      - reference/algorithms.md
      - reference/models.md
      - reference/lightning.md
      - reference/trl.md
      - reference/scaling.md
      - reference/samplers.md
      - reference/backends.md
  - Python API:
      - reference/api/lit_rl.md
      - reference/api/data.md
      - reference/api/rewards.md
      - reference/api/envs.md
      - reference/api/algorithms.md
      - reference/api/samplers.md
      - reference/api/callbacks.md
  - Measurements:
      - results/learning.md
      - results/speed.md
  - architecture.md
