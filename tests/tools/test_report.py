"""tools/report.py, on run folders that are written here."""

import itertools
import json
import random
import sys
from functools import wraps
from html.parser import HTMLParser
from statistics import mean, stdev

import pytest
from matplotlib.figure import Figure
from pytest import approx

import evaluate
import report
import tasks
from cr3.evaluation.saved import write_predictions
from cr3.evaluation.scoring import Item

GROUP = {"step": 1, "task": "count", "question": "How many?", "images": [], "answer": "2"}
GROUP |= {"completions": ["2", "3"], "rewards": [1.0, 0.0], "advantages": [0.7, -0.7]}


def step(number, **figures):
    return {"step": number, "phase": "grpo", "step_s": 1.0, **figures}


def check(number, **accuracies):
    shares = dict.fromkeys(accuracies, 1 / len(accuracies))
    return {"step": number, "val": accuracies, "val_count": dict.fromkeys(accuracies, 10), "mix": shares}


def write_run(folder, metrics=(), groups=(GROUP,), **config):
    folder.mkdir(parents=True)
    config = {"model": "m", "steps": 4, "seed": 0, "out": str(folder), "data_fingerprint": "f"} | config
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name, records in (("metrics.jsonl", metrics), ("samples.jsonl", groups)):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def make_page(*folders):
    """The page's tags, and its pieces of text."""
    report.main(list(map(str, folders)))
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = lambda text: text.strip() and texts.append(text.strip())
    parser.feed((folders[0] / "report.html").read_text("utf-8"))
    return tags, texts


@pytest.fixture
def figures(monkeypatch):
    """Each chart's axes by its key. They are then not drawn: that takes most of the time."""
    made, saved, chart = {}, [], report.chart
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))

    @wraps(chart)
    def noting(experiments, key):
        png = chart(experiments, key)
        [made[key]] = saved.pop().axes
        return png

    monkeypatch.setattr(report, "chart", noting)
    return made


def test_the_work_grows_in_proportion_to_the_steps(tmp_path, figures):
    def lines_run(steps):
        metrics = [step(n, reward=n % 7) for n in range(steps)] + [check(n, a=0.5) for n in range(0, steps, 4)]
        folders = [write_run(tmp_path / f"{steps}-{seed}", metrics, [GROUP] * steps, seed=seed) for seed in (0, 1)]
        count = itertools.count()

        def trace(frame, event, _):
            next(count)
            return None if "site-packages" in frame.f_code.co_filename else trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            report.main(list(map(str, folders)))
        finally:
            sys.settrace(before)
        return next(count)

    make_page(write_run(tmp_path / "imports", [step(1, reward=1), check(1, a=1)]))
    small, middle, large = map(lines_run, (200, 600, 1000))
    assert large - middle == approx(middle - small, rel=0.05)


def test_smoothing_is_the_mean_of_a_window_and_adds_each_value_once():
    class Counted(float):
        additions = 0

        def __radd__(self, other):
            Counted.additions += 1
            return other + float(self)

    rng = random.Random(0)
    for length in (0, 1, 19, 20, 333):
        values = [rng.random() for _ in range(length)]
        reach = length // 20
        expected = [mean(values[max(0, n - reach) : n + reach + 1]) for n in range(length)]
        Counted.additions = 0
        assert list(report.smoothed(dict(enumerate(map(Counted, values)))).values()) == approx(expected)
        assert Counted.additions == length


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"[" * 100_000, "not valid JSON"),
        (b'{"a":' * 101 + b"1" + b"}" * 101 + b"\n", '"step" is missing'),
        (b'{"step": 2, "pha\n', "not valid JSON"),
        (b"\xff\x00\x00\n", "not valid JSON"),
        (b'{"step": ' + b"9" * 5000 + b"}\n", "not valid JSON"),
        (b"[1]\n", "not a JSON object"),
        (b'{"phase": "grpo"}\n', '"step" is missing'),
        (json.dumps(GROUP | {"val": 3, "rewards": [1]}).encode(), '"(val|rewards)"'),
    ],
    ids=range(8),
)
def test_a_broken_line_is_named(tmp_path, name, line, cause):
    folder = write_run(tmp_path / "run", [step(1)])
    (folder / name).write_bytes((folder / name).read_bytes() + b"\n" + line)
    with pytest.raises(SystemExit, match=f"{name}:3: .*{cause}"):
        report.main([str(folder)])
    assert not (folder / "report.html").exists()


@pytest.mark.parametrize(
    ("value", "cause"),
    [("[" * 5000, ":1: .*nested too deeply"), ("[" * 500 + "]" * 500, ': "steps"'), ("oops", ":3: not valid JSON")],
    ids=range(3),
)
def test_a_broken_config_is_named_with_its_cause(tmp_path, value, cause):
    folder = write_run(tmp_path / "run")
    (folder / "config.json").write_text(f'{{\n"model": "m",\n"steps": {value}\n}}')
    with pytest.raises(SystemExit, match=f"config.json{cause}"):
        report.main([str(folder)])


def test_a_log_may_be_saved_by_an_editor_or_be_half_written(tmp_path):
    group = GROUP | {"question": '\\"' + "[{" * 500}
    folder = write_run(tmp_path / "run", [step(1), step(2)], [group])
    expected = report.read_run(folder, "run")
    assert len(expected.curve(("seconds", "step_s"))) == 2 and expected.groups == [group]
    log = (folder / "metrics.jsonl").read_text()
    for saved in (log.strip().encode("utf-8-sig"), log.replace("\n", "\r\n\r\n").encode("utf-16"), f"{log}{{".encode()):
        (folder / "metrics.jsonl").write_bytes(saved)
        assert report.read_run(folder, "run") == expected


def test_only_our_own_page_is_replaced(tmp_path, figures):
    folder = write_run(tmp_path / "run")
    out = folder / "report.html"
    report.main([str(folder)])
    report.main([str(folder)])
    ours = out.read_bytes()
    for theirs in (b"", b"\x89PNG\xff", "<title>CR³ training report</title>".encode(), ours + b"<p>My notes</p>"):
        out.write_bytes(theirs)
        with pytest.raises(SystemExit, match="report.html has been changed since this command wrote it"):
            report.main([str(folder)])
        assert out.read_bytes() == theirs
    out.unlink()
    out.symlink_to(folder / "config.json")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    for target in (out, folder / "metrics.jsonl", folder):
        with pytest.raises(SystemExit, match="choose another --out"):
            report.main([str(folder), f"--out={target}"])
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_users_text_stays_text(tmp_path):
    name, task, term = "_$\\x$<u>", "<u>$a_$ 数", "<u>$^$\n{{ 1 }}\ud800"
    group = GROUP | {"task": task, "completions": ["<u>", "</td>"], "answer": ["<u>", 2], "images": [None, '"><u>.png']}
    metrics = [step(1, **{term: 1}), check(1, **{task: 1}) | {"val_terms": {"<u>iou": 1}}]
    runs = write_run(tmp_path / name, metrics, [group], model="<u>"), write_run(tmp_path / "b", reward="<u>")
    tags, texts = make_page(*runs, write_evaluation(tmp_path / "<u>e", 1, instruction="<u>think"))
    assert "u" not in tags and {name, f"accuracy, {task}, %", "<u>", "</td>", "<u>iou", "<u>think"} <= set(texts)
    assert "Right answer: <u> or 2" in texts and "embedded in the data file" in "".join(texts)
    assert term.replace("\ud800", "?") in texts


def test_kl_and_a_rewards_own_terms_are_charted_and_nothing_that_is_absent(tmp_path, figures):
    usual = {"loss": 0.1, "lr": 1e-6, "skipped": False, "tasks": {"a": 1}, "decode_s": 1.0, "peak_gb": 1.0}
    metrics = [
        step(n, reward=1, accuracy=5 * n, kl=n / 8, val=n, words_s=None if n == 2 else n, **usual) for n in (1, 2, 3)
    ]
    _, texts = make_page(write_run(tmp_path / "run", [*metrics, check(3, a=float("nan"))]))
    drawn = {name: axes for (kind, name), axes in figures.items() if kind == "training"}
    assert list(drawn) == ["reward", "accuracy", "val", "words_s", "kl"] and "accuracy reward" in texts
    assert drawn["words_s"].lines[-1].get_xydata().tolist() == [[1, 1], [3, 3]]
    assert drawn["kl"].lines[-1].get_ydata() == approx([1 / 8, 2 / 8, 3 / 8])
    assert drawn["accuracy"].get_ylim()[0] <= 0 and drawn["accuracy"].get_ylim()[1] > 15


def test_seeds_are_a_mean_and_a_standard_deviation_over_the_steps_that_all_have(tmp_path, figures):
    values = [[0.1, 0.2, 0.9], [0.2, 0.4], [0.6, 0.9, 1.0, 1.0]]
    folders = []
    for seed, series in enumerate(values):
        metrics = [record for n, value in enumerate(series) for record in (step(n, reward=value), check(n, a=value))]
        folders.append(write_run(tmp_path / f"s{seed}", metrics, seed=seed))
    _, texts = make_page(*folders, write_run(tmp_path / "other", [step(0, reward=0)], lr=0.5), folders[0])
    shared = list(zip(*values, strict=False))
    for axes in (figures[report.ACCURACY], figures["training", "reward"]):
        [bold] = [line for line in axes.lines if line.get_linewidth() == 2 and len(line.get_xdata()) > 1]
        assert list(bold.get_xdata()) == [0, 1] and bold.get_ydata() == approx(list(map(mean, shared)))
        [band] = axes.collections
        for n, each in enumerate(shared):
            edges = [y for x, y in band.get_paths()[0].vertices if x == n]
            assert (min(edges), max(edges)) == approx((mean(each) - stdev(each), mean(each) + stdev(each)))
        thin = [list(line.get_ydata()) for line in axes.lines if line.get_linewidth() < 1]
        assert thin == [approx(series) for series in values]
    assert texts[texts.index("s0, s1, s2") + 1 :][:3] == ["30.0 ± 26.5 → 50.0 ± 36.1", "+20.0 ± 10.0", "0 → 1"]
    assert texts[texts.index("s0 alone") + 1 :][:3] == ["10.0 → 90.0", "+80.0", "0 → 2"] and "s1 alone" not in texts
    assert "mean ± their sample standard deviation" in "".join(texts)
    assert texts[texts.index("lr") :][:3] == ["lr", "1e-06", "0.5"]


@pytest.mark.parametrize(
    ("change", "averaged"),
    [
        ({"out": "b", "data": "moved", "resume": True, "keep": 9, "ranks": 8, "versions": {"torch": "3"}}, True),
        ({"model": "./m/", "lr": 1e-6, "val_data": None, "reward": None}, True),  # as if left out
        ({"seed": 0}, False),
        ({"steps": 5}, False),
        ({"data_fingerprint": "g"}, False),
        ({"val_data": "other.jsonl"}, False),
        ({"reward": "mine.py:reward"}, False),
        ({"code": {"commit": "b"}}, False),
    ],
)
def test_which_runs_are_seeds_of_one_experiment(change, averaged):
    config = {"model": "m", "seed": 0, "steps": 4, "data": "d", "data_fingerprint": "f", "code": {"commit": "a"}}
    runs = [report.Run("a", config, {}, []), report.Run("b", config | {"seed": 1} | change, {}, [])]
    assert len(report.by_experiment(runs)) == (1 if averaged else 2)


def test_seeds_share_a_models_weights_wherever_its_folder_is():
    def experiments(*digests):
        configs = [{"model": f"m{n}", "seed": n, "model_digests": each} for n, each in enumerate(digests)]
        return len(report.by_experiment([report.Run("run", config, {}, []) for config in configs]))

    assert experiments({"w": "1"}, {"w": "1"}) == 1
    assert experiments({"w": "1"}, {"w": "2"}) == experiments({}, {}) == experiments(None, None) == 2


def test_the_page_opens_with_the_accuracy_over_all_rows_and_charts_the_held_out_terms(tmp_path, figures):
    more = {"val_count": {"a": 30, "b": 10}, "val_reward": 1.5}
    metrics = [check(n, a=n / 4, b=1) | more | {"val_terms": {"iou": 3 * n}} for n in (0, 2)]
    _, texts = make_page(write_run(tmp_path / "run", [*metrics, step(1), step(2)]))
    opening = texts[texts.index("Held-out, before and after") :][:12]
    assert opening[7:] == ["25.0 → 62.5", "+37.5", "0 → 2", "run is not finished:", "2 of 4 steps."]
    assert figures[report.ACCURACY].lines[0].get_xydata().tolist() == [[0, 0.25], [2, 0.625]]
    assert figures["val_terms", "iou"].lines[0].get_xydata().tolist() == [[0, 0], [2, 6]]
    assert "1.500 → 1.500" in texts


def write_evaluation(folder, right, **entries):
    questions = [tasks.Question(str(n), "", (), "Yes") for n in range(4)]
    items = [Item(question, question.id, {"accuracy": ""}, {"Yes": "", "No": ""}) for question in questions]
    folder.mkdir()
    write_predictions(folder / "vsr.tsv", items, ["Yes"] * right + ["No"] * (4 - right))
    evaluate.main([f"--score=vsr={folder}/vsr.tsv", f"--out={folder}"])
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(json.dumps({"vsr": results["vsr"] | entries}))
    return folder


def test_evaluations_show_what_was_set_apart_from_what_was_scored(tmp_path):
    before = write_evaluation(tmp_path / "before", 1, max_pixels=3136, cut_off=12.5)
    _, texts = make_page(before, write_evaluation(tmp_path / "after", 3, max_pixels=784))
    assert texts[texts.index("less before, paired") + 1].startswith("+50.0 (")
    assert "set differently in max_pixels:" in "".join(texts)
    scored, settings = texts.index("What was scored"), texts.index("What was set")
    assert scored < texts.index("cut_off") < settings < texts.index("max_pixels")


def test_evaluations_of_two_readers_are_not_compared(tmp_path):
    _, texts = make_page(
        write_evaluation(tmp_path / "a", 1, reader=None), write_evaluation(tmp_path / "b", 3, reader=7)
    )
    assert "evaluate.py --score" in texts[texts.index("less a, paired") + 1] and "+50" not in "".join(texts)
