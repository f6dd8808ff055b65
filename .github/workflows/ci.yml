name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  laptop: # what a student runs, on one process
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt pytest nbclient ipykernel
      - run: pytest test_core.py
      - run: python tools/lesson.py
      - run: python tools/lesson.py --resume --steps 52
      - run: python evaluate.py --model runs/lesson/model --benchmark questions=runs/lesson/lesson/drawings/held-out.jsonl
      - run: python ask.py --model runs/lesson/model --image runs/lesson/lesson/drawings/0.png --prompt "Red or blue?"
      - run: jupyter execute docs/lesson.ipynb
