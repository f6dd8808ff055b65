"""Every command that writes a folder, as quickly as each can run, and a way to kill one at a chosen point."""

import os
import signal
import sys

import evaluate
import filter_data
import scenes
import train

SFT = "--method sft --steps 2 --batch-size 1 --val-size 0 --max-pixels 3136 --save-every 1 --lr 1e-3"
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")  # audit events; the first is also os.replace's


def run_train(model, data, out, more=""):
    train.main(["--model", str(model), "--data", str(data), "--out", str(out), *SFT.split(), *more.split()])


def run_evaluate(model, data, out, more=""):
    quick = "--max-new-tokens 1 --max-pixels 3136"
    evaluate.main([f"--model={model}", f"--benchmark=triplets={data}", f"--out={out}", *quick.split(), *more.split()])


def run_filter(model, data, out, more=""):
    """With stand-ins for the two encoders."""
    originals = filter_data.text_scores, filter_data.image_scores
    filter_data.text_scores = lambda name, triplets: [0.8] * len(triplets)
    filter_data.image_scores = lambda name, triplets, batch_size: [0.8] * len(triplets)
    try:
        filter_data.main([f"--source={data}", f"--out={out}", *more.split()])
    finally:
        filter_data.text_scores, filter_data.image_scores = originals


def run_scenes(model, data, out, more=""):
    scenes.write_scenes(out, 3, *map(int, more.split()))


def run_report(model, data, out, more=""):
    import report

    report.main([str(out)])


def die_at(folder, count, ending=""):
    """SIGKILL this process just before its count-th change to a path in the folder that has this ending."""
    left = [count]

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        path = str(arguments[0]) if writes or event in CHANGES else ""
        if path.startswith(str(folder)) and path.endswith(ending):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def killed(point, function, *arguments):
    die_at(*point)
    function(*arguments)


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and not file.name.startswith(".cr3")]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def plant(folder, names):
    """Files of the user's. Returns them as contents() would."""
    planted = {name: f'{{"mine": "{name}"}}\n'.encode() for name in names.split()}
    for name, content in planted.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return planted
