site_name: replaykit
site_description: Bit-exact, compressed, fast experience replay for Gymnasium
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/hooks.py]
watch: [README.md, replaykit]

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            # Some classes document arguments that they pass on to their base class.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            extensions: [griffe_inherited_docstrings, docs/defaults.py]
            # The second lists what only replaykit's own packages call.
            filters:
              - "!^_"
              - "!^(core|core_class|from_core|from_contents|members|rewrapped|transformed)$"
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Start:
      - installing.md
      - tutorial.md
      - buffers.md
      - Replays: replays.md
      - recording.md
      - files.md
      - viewing.md
  - Guides:
      - agents.md
      - own-algorithm.md
      - own-loop.md
      - sb3.md
      - recipes.md
      - gpu.md
      - folders.md
      - Codecs: codecs.md
      - converting.md
      - selfplay.md
      - graphs.md
      - tuning.md
      - Clusters: cluster.md
  - Results:
      - results.md
      - benchmarks.md
  - Reference:
      - Packages and commands: reference.md
      - api/replaykit.md
      - api/wrappers.md
      - api/view.md
      - api/io.md
      - api/sb3.md
      - api/agents.md
      - api/envs.md
      - api/selfplay.md
      - api/graphs.md
      - api/tune.md
      - api/distributed.md
  - Project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
