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

MODULES = {name: name for name in ("train", "evaluate", "report", "ask", "scenes", "lesson")}
MODULES["filter"] = "filter_data"


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print(__doc__)
    elif command in MODULES:
        sys.argv = [f"cr3 {command}", *sys.argv[2:]]
        runpy.run_module(f"cr3.{MODULES[command]}", run_name="__main__")
    else:
        sys.exit(f"error: there is no command {command}; choose from {', '.join(sorted(MODULES))}")


if __name__ == "__main__":
    main()
