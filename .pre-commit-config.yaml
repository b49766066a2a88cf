# `make hooks` installs these. They use the tools in .venv, so they run the locked versions, as `make lint` does.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^gpulab/.*\.py$
        pass_filenames: false
      - id: links
        name: links reach their targets
        entry: .venv/bin/pytest --quiet tests/test_links.py
        language: system
        types_or: [markdown, jupyter]
        pass_filenames: false
      - id: conflict-markers
        name: no conflict markers
        entry: "^(<{7}|>{7}) "
        language: pygrep
        types: [text]
