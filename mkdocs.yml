site_name: mmadapt
theme:
  name: readthedocs
  highlightjs: false  # It would come from the network.
extra_css: [wrap.css]
use_directory_urls: false  # so that site/index.html opens from the disk
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Getting started: [tutorial.md, tasks.md, troubleshooting.md, glossary.md, upgrading.md]
  - The right run: [recipes.md, fine-tuning.md, batch-size.md, schedulers.md]
  - A run that survives: [oom-recovery.md, fault-tolerance.md, resuming.md]
  - A fast run: [loading.md, fast-pipeline.md, frame-cache.md]
  - Reference:
      - command-line.md
      - api.md
      - compatibility.md
      - models.md
      - benchmarks.md
      - rescaling.md
      - reference/own-settings.md
      - reference/micro-batches.md
      - reference/step-plan.md
      - reference/probe.md
      - reference/recovery.md
      - reference/checkpoints.md
      - reference/frame-cache.md
      - reference/patches.md
  - For developers: [architecture.md, software-device.md]
