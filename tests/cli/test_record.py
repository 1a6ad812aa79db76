"""A run's own files are verified by every command, and say what ran."""

import json
import random
import shutil
from pathlib import Path

import pytest

import jaxtrain
from jaxtrain.errors import ConfigError
from jaxtrain.recipes import run_files
from jaxtrain.storage.cache import cache_root
from jaxtrain.storage.paths import as_path
from jaxtrain.training.callbacks.callback import Callback

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN = Path("run")
CONFIG = RUN / "config.yaml"
TINY = [
    "tokenizer.kind=char",
    "data={batch_size: 4, seq_len: 8}",
    "model={d_model: 8, num_heads: 2, num_layers: 1}",
    "optimizer={lr: 0.02, schedule: constant}",
    "train={log_every: 1, eval_every: 0}",
    "samples.every=0",
    "checkpoint={every: 1, keep_last: 9, keep_best: 0}",
]
READERS = [
    ("eval", RUN),
    ("generate", RUN, "--prompt", "a"),
    ("chat", RUN),
    ("export", RUN, "--out", "out"),
    ("inspect", RUN),
    ("run_dir=run", "train.steps=9"),
    ("--config", CONFIG, "train.steps=9"),
    ("--data", "book.txt", "run_dir=new", "model.pretrained=run", "data.batch_size=4"),
]


@pytest.fixture(scope="module")
def project(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "book.txt").write_text("The cat sat on a mat.\n" * 40)
    command("--data", folder / "book.txt", *TINY, "train.steps=3", f"run_dir={folder / 'run'}")
    return folder


@pytest.fixture(autouse=True)
def inside_a_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))


def files():
    return {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def swap_ids():
    definition = json.loads((RUN / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab["a"], vocab["t"] = vocab["t"], vocab["a"]
    (RUN / "tokenizer.json").write_text(json.dumps(definition))


def rates():
    """The rate that each config in the folder names."""
    lines = {file.stem: file.read_text().split() for file in RUN.glob("config*.yaml")}
    return {name: float(words[words.index("lr:") + 1]) for name, words in lines.items()}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.yaml", lambda: edit(CONFIG, "norm_eps: 1", "norm_eps: 9")),
        ("tokenizer.json", swap_ids),
        ("tokenizer_config.json", lambda: (RUN / "tokenizer_config.json").write_text("{}")),
    ],
)
def test_an_edit_is_refused_by_every_command_and_the_advice_works(command, name, change):
    before = files()
    change()
    for arguments in READERS:
        said = command(*arguments, status=2).err
        assert f"{name} has been changed" in said and "delete the file" in said, arguments
    with pytest.raises(ConfigError, match="has been changed"):
        jaxtrain.load(RUN)
    (RUN / name).unlink()
    assert "restored" in command("inspect", RUN).err
    assert files() == before


def test_comments_line_ends_and_layout_are_no_change(caplog):
    CONFIG.write_bytes(b"# Mine.\r\n" + CONFIG.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = RUN / "tokenizer.json"
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()), indent=4))
    before = files()
    run_files.stored_config(RUN)
    assert files() == before and not caplog.text


@pytest.mark.parametrize("name", ["config.yaml", "tokenizer.json", run_files.RECORD])
def test_no_damage_changes_what_a_resume_uses(name):
    expected, before, rng = run_files.recorded_config(RUN), files(), random.Random(0)
    whole, tokenizer = before[RUN / name], RUN / "tokenizer.json"
    for _ in range(6):
        at = rng.randrange(len(whole) - 9)
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        for content in (flipped, whole[:at], whole[:at] + bytes(8) + whole[at + 8 :]):
            (RUN / name).write_bytes(content)
            try:
                assert run_files.recorded_config(RUN) == expected
            except ConfigError as error:
                assert content is flipped and "delete the file" in str(error)
            else:
                assert json.loads(tokenizer.read_text()) == json.loads(before[tokenizer])


def test_an_edited_rate_is_said_and_counts_only_as_the_config(command, logged):
    edit(CONFIG, "lr: 0.02", "lr: 0.03")
    assert "optimizer.lr: 0.02 -> 0.03" in command("run_dir=run", "train.steps=4").err
    assert rates() == {"config-until-3": 0.02, "config": 0.02}
    edit(CONFIG, "lr: 0.02", "lr: 0.03")
    said = command("--config", CONFIG, "train.steps=5").err
    assert "Changed: optimizer.lr: 0.02 -> 0.03" in said and "warning" not in said
    assert rates() == {"config-until-3": 0.02, "config-until-4": 0.02, "config": 0.03}
    assert list(logged(RUN, "train/lr").values()) == pytest.approx([0.02] * 4 + [0.03])


def test_falling_back_behind_a_change_moves_it(command, logged):
    command("run_dir=run", "train.steps=4", "optimizer.lr=0.5")
    for step in "34":
        (RUN / "checkpoints" / step / "checkpoint.json").write_text("damaged")
    assert "now holds from step 2" in command("run_dir=run").err
    assert rates() == {"config-until-2": 0.02, "config": 0.5}
    assert list(logged(RUN, "train/lr").values()) == pytest.approx([0.02, 0.02, 0.5, 0.5])


def test_a_finished_run_is_untouched_by_another_rate(command):
    before = files()
    said = command("run_dir=run", "optimizer.lr=0.5", status=2).err
    assert "choose a new run_dir" in said and files() == before


def test_a_run_that_stopped_early_is_untouched_by_another_rate(command):
    patient = "early_stopping={patience: 1, min_delta: 9}", "train.eval_every=1"
    assert "stopped early" in command("run_dir=run", "train.steps=50", *patient).out
    before = files()
    said = command("run_dir=run", "optimizer.lr=0.5", status=2).err
    assert "choose a new run_dir" in said and files() == before


class Fails(Callback):
    def on_train_batch_begin(self, trainer, batch):
        raise ConfigError("no step")


def test_a_change_that_dies_before_its_first_step_leaves_no_claim(command):
    before = CONFIG.read_text()
    failing = f"callbacks=[{{target: '{__name__}:Fails'}}]"
    said = command("run_dir=run", "train.steps=5", "optimizer.lr=0.5", failing, status=2).err
    assert "no step" in said
    assert CONFIG.read_text() == before and rates() == {"config": 0.02}


@pytest.mark.parametrize("writes", range(6))
def test_no_kill_between_two_writes_leaves_a_refused_run(monkeypatch, writes):
    old = run_files.read_record(RUN).files
    run_files.write_record(RUN, run_files.StoredFiles(old | {"notes.txt": "old"}))
    text = old["config.yaml"].replace("lr: 0.02", "lr: 0.5")
    new = run_files.StoredFiles(
        old | {"notes.txt": "new", "config.yaml": text}, {3: old["config.yaml"]}
    )
    allowed, write = iter(range(writes)), run_files.write_file

    def write_until_killed(*arguments):
        if next(allowed, None) is not None:
            write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(run_files, "write_file", write_until_killed)
        run_files.write_record(RUN, new)
    found = run_files.stored_config(RUN).optimizer.lr, (RUN / "notes.txt").read_text()
    assert found == ((0.5, "new") if writes else (0.02, "old"))


def test_a_resume_needs_no_pretrained_model_where_it_was(command, monkeypatch, tmp_path):
    RUN.rename("base")
    arguments = "--data", "book.txt", "run_dir=run", "model.pretrained=base", *TINY[1:]
    command(*arguments, "train.steps=1")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "moved"))
    command("inspect", *arguments)
    shutil.rmtree(tmp_path / "copy")
    command("inspect", *arguments)
    assert "model.pretrained" in command(*arguments, "model.pretrained=other", status=2).err
    shutil.rmtree("base")
    assert "at step 2" in command(*arguments, "train.steps=2").out


def test_a_run_of_format_1_has_its_tokenizer_checked(command):
    shutil.rmtree(RUN)
    shutil.copytree(FIXTURES / "format_1", ".", dirs_exist_ok=True)
    swap_ids()
    for arguments in READERS[:-1]:
        assert "is not what the run was trained with" in command(*arguments, status=2).err


def test_a_damaged_record_and_zeroed_tokens_are_made_again(command, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    command("run_dir=run")
    before = run_files.recorded_config(RUN), run_files.read_record(RUN).files.keys()
    tokens = {file: file.read_bytes() for file in cache_root().glob("text-tokens/*/ids")}
    (RUN / run_files.RECORD).write_text("{")
    assert len(tokens) == 2
    for file, content in tokens.items():
        file.write_bytes(bytes(len(content)))
    said = command("run_dir=run").err
    assert {file: file.read_bytes() for file in tokens} == tokens
    assert f"{run_files.RECORD} is damaged" in said and said.count("is being made again") == 2
    assert (run_files.recorded_config(RUN), run_files.read_record(RUN).files.keys()) == before


def test_a_recipes_file_is_verified_in_a_bucket(bucket):
    folder = as_path(f"{bucket}/run")
    (folder / "checkpoints/3/SHA256SUMS").write_text("committed")
    texts = run_files.read_record(RUN).files | {"labels.txt": "cat\ndog\n"}
    run_files.write_record(folder, run_files.StoredFiles(texts, {1: texts["config.yaml"]}))
    run_files.write_record(folder, run_files.StoredFiles(texts, {2: texts["config.yaml"]}))
    assert [file.name for file in folder.glob("config-until-*")] == ["config-until-2.yaml"]
    (folder / "labels.txt").write_text("dog\ncat\n")
    with pytest.raises(ConfigError, match=r"labels\.txt has been changed"):
        run_files.stored_config(folder)
    (folder / "labels.txt").unlink()
    assert run_files.stored_config(folder).run_dir == str(folder)
    assert (folder / "labels.txt").read_text() == "cat\ndog\n"
