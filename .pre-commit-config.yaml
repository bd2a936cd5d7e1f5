# The hook uses the project's own environment, so that its versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, jupyter]
