"""cr3 COMMAND [flags], or torchrun -m cr3 COMMAND [flags]

  train      train a vision-language model with GRPO
  filter     keep the hard triplets of a raw data set
  evaluate   score a model, or its saved predictions, on benchmarks
  report     write an HTML page about one or more runs
  ask        ask a model about your own images and captions
  scenes     draw the built-in triplets
  lesson     watch a tiny model learn by GRPO, offline, in under a minute

cr3 COMMAND --help lists a command's flags.
"""

import runpy
import sys

from cr3 import SCRIPTS
from cr3.errors import UserError, reported

COMMANDS = {
    "train": "train.py",
    "filter": "filter_data.py",
    "evaluate": "evaluate.py",
    "report": "tools/report.py",
    "ask": "ask.py",
    "scenes": "scenes.py",
    "lesson": "tools/lesson.py",
}


@reported()
def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print(__doc__)
        return
    if command not in COMMANDS:
        raise UserError(f"there is no command {command}; choose from {', '.join(sorted(COMMANDS))}")
    script = SCRIPTS / COMMANDS[command]
    sys.path.insert(0, str(script.parent))  # as `python SCRIPT` does
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
