import re
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxtrain.config import sources, validation, yaml_text
from jaxtrain.config.keys import all_keys
from jaxtrain.errors import ConfigError
from tests.data.damage import damaged

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "run.yaml"

    def load(text, *overrides, data=None, under=None):
        file.write_bytes(text if isinstance(text, bytes) else (text or "{}").encode())
        return sources.resolve(sources.read_settings(str(file), data, overrides), under)

    return load


def test_exponents_are_numbers_in_a_file_and_in_an_override(load):
    assert load("optimizer: {lr: 1e-4}").optimizer.lr == 0.0001
    config = load("", "optimizer.lr=1e-4", "train.steps=1e4", "train.log_every=1e3")
    assert config.optimizer.lr == 0.0001
    assert repr((config.train.steps, config.train.log_every)) == "(10000, 1000)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {weigth_decay: 0}", "optimizer.weigth_decay .* mean weight_decay"),
        ("data: {tasks: {a: {path: x, wieght: 1}}}", "data.tasks.a.wieght .* mean weight"),
        ("lr: 1", "mean optimizer.lr"),
        ("optimizer.lr: 1", "nest the keys"),
        ("seed: 1\nseed: 2", 'line 2 .*duplicate key "seed"'),
        ("model:\n\tbias: true", "line 2 .*tabs"),
        ("data: {tasks: {a: {weight: 1}}}", "data.tasks.a.path must be set"),
        ("data: {batch_size: true}", "data.batch_size is True"),
        ("optimizer: {lr: .nan}", "optimizer.lr is nan"),
        ("checkpoint: {mode: mn}", "'min' or 'max'"),
        ("train: {log_every: often}", "train.log_every is 'often'"),
        ("train: {steps: 1, epochs: 1}", "both train.steps and train.epochs"),
        ("model: 3", "model is 3: .*group of keys"),
        ('run_dir: "a\\0"', "run_dir .*NUL"),
        ("callbacks: [{a: 1}]", "callbacks.0 needs a target"),
        ("- 1", "not a config"),
        (b"", "is empty"),
        ("seed:\xa01\nrecipe: lm", "line 1 .*no-break space"),
        ("seed：1\nrecipe: lm", "line 1 .*full-width"),
        ("train:\n\u3000steps: 3", "full-width"),
        ("optimizer: {lr:0.1}", "space after the colon"),
        ("seed = 3", "write `key: value`"),
        ("```yaml\nseed: 3\n```", "Remove the ```"),
        ("train: {steps: 1,000}", "comma inside a number"),
        ("optimizer:\n  lr: 0,001", "no comma"),
        ("train: {ema_decay: None}", "write null"),
        ("tokenizer:\n  path: *.json", "line 2 .*in quotes"),
        (r'run_dir: "D:\my runs"', "line 1 .*write paths with /"),
        (r'run_dir: "runs\new"', "run_dir .*control character.*write paths with /"),
        (r"data: {tasks: {a: {path: [C:\a.txt]}}}", "data.tasks.a.path .*a Windows path"),
        ("seed: !!python/name:os.sep", "not valid YAML"),
        (b"seed: 1\n# caf\xe9", "line 2 is not UTF-8"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (yaml_text.MAX_BYTES + 1), "over 1 MB"),
        ("a: " + "[" * 100 + "]" * 100, "nested 32 deep"),
        (LAUGHS, "50,000 values"),
        (f"a: [&a {'x' * 2000}{', *a' * 600}]", "1 MB"),
        ("recipe_args: &a {b: *a}", "limits"),
        ("seed: 0x" + "f" * 5000, "100 digits"),
    ],
    ids=["size", "nesting", "aliases", "aliased text", "cycle", "digits"],
)
def test_limits(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    "override",
    ["a=" + "x" * (yaml_text.MAX_BYTES + 1), f"a={LAUGHS}", "a." * 20 + "a=" + "[" * 20 + "]" * 20],
    ids=["size", "aliases", "nesting with its keys"],
)
def test_an_override_has_the_same_limits(load, override):
    with pytest.raises(ConfigError, match="past the limits"):
        load("", override)


def test_only_the_first_wrong_keys_are_looked_up(load):
    with pytest.raises(ConfigError) as caught:
        load("".join(f"k{n}: 1\n" for n in range(50)))
    assert len(str(caught.value).splitlines()) == 8


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_saved_on_windows_is_the_same_config(load, encoding):
    text = "samples:\n  prompts: [红楼梦]\nmodel:\n  # bias: true\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


@pytest.mark.parametrize(
    ("stored", "file", "overrides", "length"),
    [
        ("", "", [], (1000, None)),
        ("", "train: {epochs: 3}", [], (None, 3)),
        ("", "train: {epochs: 3}", ["train.steps=5"], (5, None)),
        ("", "train: {steps: 5}", ["train.epochs=3"], (None, 3)),
        ("train: {epochs: 3}", "", [], (None, 3)),
        ("train: {epochs: 3}", "train: {steps: 5}", [], (5, None)),
    ],
)
def test_the_latest_length_clears_the_other(load, stored, file, overrides, length):
    train = load(file, *overrides, under=load(stored)).train
    assert (train.steps, train.epochs) == length


@pytest.mark.parametrize("overrides", [["train.steps=1", "train.epochs=1"], ["seed"], ["a..b=1"]])
def test_a_wrong_override_is_refused(load, overrides):
    with pytest.raises(ConfigError, match=r"sets both|not an override"):
        load("", *overrides)


TWO_TASKS = "data: {tasks: {a: {path: a.txt}, b: {path: b.txt}}}"


def test_data_replaces_the_tasks_and_paths_start_at_the_working_directory(load):
    config = load(TWO_TASKS, data="books/c.txt")
    assert {k: t.path for k, t in config.data.tasks.items()} == {
        "c": str(Path.cwd() / "books/c.txt")
    }
    assert config.run_dir == str(Path.cwd() / "runs/c")


def test_changing_one_stored_task_keeps_the_others(load):
    tasks = load("", "data.tasks.a.weight={0: 1, 9: 3}", under=load(TWO_TASKS)).data.tasks
    assert {name: task.weight for name, task in tasks.items()} == {"a": {0: 1, 9: 3}, "b": 1}


@pytest.mark.parametrize("name", ["007", "1e3", "a: b #c", "2025-01-31"])
def test_a_path_in_an_override_stays_text(load, name):
    assert Path(load("", f"run_dir={name}").run_dir).name == name


def test_a_number_as_a_path_or_a_prompt_keeps_its_spelling(load):
    config = load("run_dir: 1.10\nrecipe: a:b\nrecipe_args: {prompts: 5}", "samples.prompts=[007]")
    assert (Path(config.run_dir).name, config.samples.prompts) == ("1.10", ["007"])
    assert config.recipe_args == {"prompts": 5}


def test_backslashes_separate_folders_unless_a_file_is_so_named(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load("", data="我的 书\\a.txt") == load("", data="我的 书/a.txt")
    (tmp_path / "b\\a.txt").touch()
    assert load("", data="b\\a.txt").data.tasks["a"].path == str(tmp_path / "b\\a.txt")


def test_a_run_from_another_system_keeps_its_paths(load):
    stored = validation.validate({"data": {"tasks": {"a": {"path": "C:\\a.txt"}}}})
    assert load("", under=stored).data.tasks == stored.data.tasks


KEYS = [key.replace("NAME", "a") for key in all_keys()]
PIECES = [*"[]{}:,-?|>'\"#\n\t 1", ": ", "&a ", "*a", "<<", "null", "1e999", '"\\UFFFFFFFF"', "~a"]
PIECES += ["!!set ", "!!binary ", "!!int ", "!!omap ", "!!bool ", "data", "tasks", "train", "path"]
YAML_LIKE = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
VALID = b"""seed: &a 1
data:
  tasks: {a: {path: ["a b.txt"], weight: {0: *a, 9: 2.5}}}  # Two stages.
samples:
  prompts:
    - Once
"""


@settings(max_examples=200)
@given(
    st.binary() | YAML_LIKE | damaged(VALID),
    st.lists(st.tuples(st.sampled_from(KEYS), YAML_LIKE), max_size=1),
)
@example(VALID, [])
@example(b"%YAML 1.3\n---\n", [])
@example(b"{[1]: 2, null: 3, 4: 5}", [])
def test_any_input_gives_a_config_that_can_be_stored_or_a_config_error(load, text, overrides):
    try:
        config = load(text, *map("=".join, overrides))
    except ConfigError:
        return
    assert load(yaml_text.dump(sources.as_plain(config))) == config


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.yaml")), ids=lambda file: file.name)
def test_every_shipped_config_is_valid_and_has_its_own_run_folder(load, file):
    name = {"vision_language": "vlm"}.get(file.stem, file.stem)
    assert Path(load(file.read_bytes()).run_dir).name == name


def test_the_reference_lists_every_key_with_its_default(load):
    page = (ROOT / "docs/reference/config.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (.+?) \|", page.partition("## Keys")[2], re.M))
    keys = all_keys()
    groups = {key.rpartition(".")[0] for key in keys} - {"early_stopping", "model.lora"}
    assert rows.keys() == set(keys) - groups
    base = "data: {tasks: {NAME: {path: x}}}\nearly_stopping: {}\nmodel: {lora: {}}"
    for key, cell in rows.items():
        if cell.startswith("`") and key not in ("early_stopping", "model.lora"):
            assert load(base, f"{key}={cell.strip('`')}") == load(base), key
