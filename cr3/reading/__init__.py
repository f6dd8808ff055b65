"""What a reply says: one reader for benchmarks, validation and a user's own answers. No torch.

text.py      a reply without its thinking, LaTeX and Markdown
numerals.py  numbers, however they are written
marks.py     where a reply names an option or a number
cues.py      the wordings with which it declares, denies or doubts one
rules.py     which of them is its answer
values.py    whether that answer is the key
"""

VERSION = 2  # in results.json. Raise it with any change that can move a score
