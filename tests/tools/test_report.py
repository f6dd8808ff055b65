"""tools/report.py, on run folders that are written here."""

import itertools
import json
import random
import sys
import warnings
from html.parser import HTMLParser
from statistics import mean, stdev

import pytest
from pytest import approx

import report
from cr3.report import charts, curves, seeds

GROUP = {"step": 1, "task": "count", "question": "How many?", "images": [], "answer": "2"}
GROUP |= {"completions": ["2", "3"], "rewards": [1.0, 0.0], "advantages": [0.7, -0.7]}


def step(number, **figures):
    return {"step": number, "phase": "grpo", "step_s": 1.0, **figures}


def check(number, **accuracies):
    return {"step": number, "val": accuracies, "mix": dict.fromkeys(accuracies, 1 / len(accuracies))}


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
    parser.handle_data = texts.append
    parser.feed((folders[0] / "report.html").read_text("utf-8"))
    return tags, texts


@pytest.fixture
def figures(monkeypatch):
    """The page's figures, which are then not drawn: that takes most of the time."""
    made = []
    monkeypatch.setattr(charts, "embed", lambda figure, description: made.append(figure) or "")
    return made


def by_title(figure):
    return {axes.get_title(): axes for axes in figure.axes if axes.get_title()}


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
        assert list(curves.smoothed(dict(enumerate(map(Counted, values)))).values()) == approx(expected)
        assert Counted.additions == length


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"[" * 100_000, "nested more than 100 levels deep"),
        (b'{"a":' * 101 + b"1" + b"}" * 101 + b"\n", "nested more than 100 levels deep"),
        (b'{"step": 2, "pha\n', "not valid JSON"),
        (b"\xff\x00\x00\n", "not valid JSON"),
        (b'{"step": ' + b"9" * 5000 + b"}\n", "too many digits"),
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


@pytest.mark.parametrize("value", ["[" * 5000, "[" * 500 + "]" * 500, "oops"], ids=range(3))
def test_a_broken_config_is_named_with_its_line(tmp_path, value):
    folder = write_run(tmp_path / "run")
    (folder / "config.json").write_text(f'{{\n"model": "m",\n"steps": {value}\n}}')
    with pytest.raises(SystemExit, match="config.json:3: "):
        report.main([str(folder)])


def test_a_log_may_be_saved_by_an_editor_or_be_half_written(tmp_path):
    group = GROUP | {"question": '\\"' + "[{" * 500}
    folder = write_run(tmp_path / "run", [step(1), step(2)], [group])
    expected = report.read_run(folder, "run")
    assert len(expected.steps) == 2 and expected.groups == [group]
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


def test_users_text_stays_text(tmp_path, monkeypatch):
    made, embed = [], charts.embed
    monkeypatch.setattr(charts, "embed", lambda figure, description: made.append(figure) or embed(figure, description))
    name, task, term = "_$\\x$<u>", "<u>$a_$ 数", "<u>$^$\n\ud800"
    group = GROUP | {"task": task, "completions": ["<u>", "</td>"], "answer": ["<u>", 2], "images": [None, "<u>.png"]}
    metrics = [step(1, **{term: 1}), check(1, **{task: 1})]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        tags, texts = make_page(write_run(tmp_path / name, metrics, [group]), write_run(tmp_path / "b", reward="<u>"))
    assert "u" not in tags and {name, task, "<u>", "</td>"} <= set(texts)
    assert "Right answer: <u> or 2" in "".join(texts) and "embedded in the data file" in "".join(texts)
    assert list(by_title(made[0])) == ["<u>$a_$ \\u6570"] and list(by_title(made[1])) == ["<u>$^$\\n\\ud800"]
    assert [label.get_text() for label in made[1].legends[0].get_texts()] == [name, "b"]


def test_kl_and_a_rewards_own_terms_are_charted_and_nothing_that_is_absent(tmp_path, figures):
    usual = {"loss": 0.1, "lr": 1e-6, "skipped": False, "tasks": {"a": 1}, "decode_s": 1.0, "peak_gb": 1.0}
    metrics = [
        step(n, reward=1, accuracy=5 * n, kl=n / 8, val=n, words_s=None if n == 2 else n, **usual) for n in (1, 2, 3)
    ]
    make_page(write_run(tmp_path / "run", [*metrics, check(3, a=float("nan"))]))
    drawn = by_title(figures[1])
    assert list(drawn) == ["reward", "accuracy reward", "val", "words_s", curves.CURVES["kl"]]
    assert drawn["words_s"].lines[-1].get_xydata().tolist() == [[1, 1], [3, 3]]
    assert drawn[curves.CURVES["kl"]].lines[-1].get_ydata() == approx([1 / 8, 2 / 8, 3 / 8])
    assert drawn["accuracy reward"].get_ylim()[1] > 15


def test_seeds_are_a_mean_and_a_standard_deviation_over_the_steps_that_all_have(tmp_path, figures):
    values = [[0.1, 0.2, 0.9], [0.2, 0.4], [0.6, 0.9, 1.0, 1.0]]
    folders = []
    for seed, series in enumerate(values):
        metrics = [record for n, value in enumerate(series) for record in (step(n, reward=value), check(n, a=value))]
        folders.append(write_run(tmp_path / f"s{seed}", metrics, seed=seed))
    _, texts = make_page(*folders, write_run(tmp_path / "other", [step(0, reward=0)], lr=0.5), folders[0])
    shared = list(zip(*values, strict=False))
    for axes in (by_title(figures[0])["a"], by_title(figures[1])["reward"]):
        [bold] = [line for line in axes.lines if line.get_linewidth() == 2]
        assert list(bold.get_xdata()) == [0, 1] and bold.get_ydata() == approx(list(map(mean, shared)))
        [band] = axes.collections
        for n, each in enumerate(shared):
            edges = [y for x, y in band.get_paths()[0].vertices if x == n]
            assert (min(edges), max(edges)) == approx((mean(each) - stdev(each), mean(each) + stdev(each)))
        thin = [list(line.get_ydata()) for line in axes.lines if line.get_linewidth() < 1]
        assert thin == [approx(series) for series in values]
    assert "30.0 ± 26.5 → 50.0 ± 36.1" in texts and "mean of 3 runs ± their sample standard deviation" in "".join(texts)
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
    runs = [report.Run("a", config, [], [], []), report.Run("b", config | {"seed": 1} | change, [], [], [])]
    assert len(seeds.by_experiment(runs)) == (1 if averaged else 2)


def test_seeds_share_a_models_weights_wherever_its_folder_is():
    def experiments(*digests):
        configs = [{"model": f"m{n}", "seed": n, "model_digests": each} for n, each in enumerate(digests)]
        return len(seeds.by_experiment([report.Run("run", config, [], [], []) for config in configs]))

    assert experiments({"w": "1"}, {"w": "1"}) == 1
    assert experiments({"w": "1"}, {"w": "2"}) == experiments({}, {}) == experiments(None, None) == 2


def test_held_out_terms_are_charted_beside_the_mean_accuracy(tmp_path, figures):
    metrics = [check(n, a=n / 4, b=1) | {"val_terms": {"iou": 3 * n}} for n in (0, 2)]
    make_page(write_run(tmp_path / "run", metrics))
    drawn = {title: axes.lines[0].get_xydata().tolist() for title, axes in by_title(figures[0]).items()}
    assert drawn == {"held-out accuracy": [[0, 0.5], [2, 0.75]], "held-out iou": [[0, 0], [2, 6]]}
