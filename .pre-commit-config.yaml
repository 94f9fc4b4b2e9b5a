# `pre-commit install` runs the quick hooks before each commit. scripts/lint runs them all.
repos:
  - repo: local
    hooks:
      - {id: clang-format, name: clang-format, entry: clang-format-22 -i, language: system, types_or: [c, c++, cuda]}
      - {id: shellcheck, name: shellcheck, entry: shellcheck --external-sources, language: system, types: [shell]}
      - &python
        id: ruff-format
        name: ruff format
        entry: ruff format --quiet
        language: python
        additional_dependencies: [ruff==0.14.0, mypy==1.18.2]
        types: [python]
        require_serial: true
      - {<<: *python, id: ruff, name: ruff check, entry: ruff check --quiet}
      - {<<: *python, id: mypy, name: mypy, entry: mypy, exclude: "^tests/(?!support/)|^client/examples/"}
      # By themselves, since an example and its benchmark may share a name.
      - {<<: *python, id: mypy-examples, name: mypy on the examples, entry: mypy, files: ^client/examples/}
      - {id: clang-tidy, name: clang-tidy, entry: python3 scripts/tidy.py build, language: system, types_or: [c, c++],
         require_serial: true, stages: [manual]}
