format: jb-book
root: book/intro
parts:
  - caption: Importance
    chapters:
      - file: book/01_loss_gap
  - caption: Reference
    chapters:
      - file: book/reference/python
      - file: book/reference/circuits
      - file: book/reference/tracing
      - file: book/reference/lenses
      - file: book/reference/command_line
      - file: book/reference/formats
      - file: book/reference/performance
