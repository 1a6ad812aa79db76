"""The shortest command suits its data, and what is served is what was trained."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from jaxtrain.config.sources import read_settings, read_stored, resolve
from jaxtrain.data.tokenizer import chat_template
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes.registry import configure

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TINY = ["model={d_model: 16, num_heads: 2, num_layers: 1}", "tokenizer.kind=byte"]
BRIEFLY = ["train.steps=1", "samples.every=0", "data.batch_size=4"]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def sums(count):
    return [{"prompt": f"{n} + 1", "completion": str(n + 1)} for n in range(count)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def base(command, tmp_path_factory):
    """A model with a context of 1,024 and no chat template."""
    folder = tmp_path_factory.mktemp("base")
    keys = [f"run_dir={folder}/run", "model.max_len=1024", "data.seq_len=16", "data.val_fraction=0"]
    (folder / "a.txt").write_text("Some words. " * 50)
    command("--data", folder / "a.txt", *keys, *TINY, *BRIEFLY)
    command("export", folder / "run", "--out", folder / "model")
    config = json.loads((file := folder / "model/config.json").read_text())
    file.write_text(json.dumps({k: x for k, x in config.items() if "jaxtrain" not in k}))
    return folder / "model"


def with_template(base, template=TEMPLATE):
    (shutil.copytree(base, Path("instruct")) / "chat_template.jinja").write_text(template)
    return "instruct"


def prepared(rows, *keys, layout="packed"):
    config = configure(resolve(read_settings(None, write("a.jsonl", rows), keys)))
    return jaxtrain.prepare(config, layout=layout)


def first_row(data):
    row = data.tasks["a"][0]
    length = np.flatnonzero(row["mask"])[-1] + 1
    return [int(row["inputs"][0]), *row["targets"][:length].tolist()], row["mask"][:length]


@pytest.mark.parametrize("count", [3, 30, 100, 300, 3000])
def test_any_number_of_records_gets_enough_steps_and_few_saves(base, count):
    data = prepared(sums(count), f"model.pretrained={base}")
    config, rows = data.config, len(data.tasks["a"])
    steps = config.train.epochs * math.ceil(rows / config.data.batch_size)
    assert not (config.data.pack or config.data.drop_last) and config.data.seq_len == 16
    assert min(300, 5 * rows) <= steps <= 400 and config.train.epochs <= 20
    assert 4 <= steps / config.checkpoint.every <= 20
    assert f"train.epochs={config.train.epochs}" in data.choices[0]


def test_records_are_packed_only_if_enough_steps_are_left(base):
    keys = f"model.pretrained={base}", "data.seq_len=64"
    assert not prepared(sums(300), *keys, "train.epochs=3").config.data.pack
    assert prepared(sums(300), *keys, "train.epochs=99").config.data.pack


def test_a_short_text_is_not_read_hundreds_of_times_and_a_long_run_saves_seldom(command):
    Path("a.txt").write_text("Some words. " * 7)
    keys = ["--data", "a.txt", *TINY, "data={seq_len: 16, batch_size: 4}", "samples.every=0"]
    command(*keys)
    assert read_stored(Path("runs/a")).train.steps == 30
    command(*keys, "run_dir=long", "train.steps=100")
    assert read_stored(Path("long")).checkpoint.every == "5 epochs"


@pytest.mark.parametrize("layout", ["packed", "paired"])
def test_rows_fit_the_longest_record_and_one_past_the_context_is_refused(base, layout):
    def rows(length):
        return [{"prompt": "?", "chosen": "a" * n, "rejected": "b"} for n in (5, length)]

    keys = f"model.pretrained={base}", "data={val_fraction: 0, pack: false}"
    part = prepared(rows(700), *keys, layout=layout).prepared.parts["a"].train
    assert part.targets >= 707 and part.records.truncated == part.records.dropped == 0
    with pytest.raises(DataError, match=r"line 2 takes 1,1\d\d tokens.*data.seq_len=1024"):
        prepared(rows(1100), *keys, layout=layout)
    cut = prepared(rows(1100), *keys, "data.seq_len=1024", layout=layout).prepared.parts["a"].train
    assert cut.records.truncated + cut.records.dropped == 1


def test_a_config_whose_rows_have_grown_resumes_and_a_typed_length_cuts(command, base):
    Path("a.yaml").write_text("data: {seq_len: 16, truncate: false, val_fraction: 0}")
    rows = [{"prompt": "?", "completion": "a" * 40}] * 4
    keys = ["--config", "a.yaml", "--data", write("a.jsonl", rows), f"model.pretrained={base}"]
    assert "data.seq_len=48" in command(*keys, *BRIEFLY).err
    assert "from step 1" in command(*keys, *BRIEFLY, "train.steps=2").err
    assert "4 are truncated" in command("inspect", *keys, "run_dir=other", "data.seq_len=16").err


def test_eval_scores_all_of_a_longer_record_and_generate_refuses_a_longer_prompt(command, base):
    command("--data", write("a.jsonl", sums(9)), f"model.pretrained={base}", *BRIEFLY)
    longer = write("b.jsonl", [{"text": "?", "reply": "a" * 700}])
    keys = "data.tasks.b.fields={prompt: text, completion: reply}"
    figures = json.loads(command("eval", "runs/a", "--data", longer, keys, "--json").out)
    assert figures["val/tokens"] == 701 and "val/token_accuracy" in figures
    assert "limit is 1,024" in command("generate", "runs/a", "--prompt", "a" * 1100, status=2).err


@pytest.mark.parametrize("is_instruct", [True, False])
@pytest.mark.parametrize("form", ["completion", "raw", "chat"])
def test_an_exports_template_gives_the_ids_that_were_trained_on(command, base, is_instruct, form):
    transformers = pytest.importorskip("transformers")
    chat = [{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": "4"}]
    chat[:0] = [{"role": "system", "content": "Add."}] * (form == "chat")
    row = {"messages": chat} if form == "chat" else {"prompt": "2 + 2", "completion": "4"}
    keys = [f"model.pretrained={with_template(base) if is_instruct else base}", *BRIEFLY]
    keys += ["samples.format=completion"] * (form == "raw")
    data = prepared([row], *keys)
    ids, is_scored = first_row(data)
    assert ("[user]" in data.tokenizer.decode(ids)) == (is_instruct and form != "raw")

    command("--data", "a.jsonl", *keys)
    command("export", "runs/a", "--out", "out")
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    assert theirs.apply_chat_template(chat)["input_ids"] == ids
    asked = theirs.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    assert asked == ids[: is_scored.argmax() + 1]
    assert (tokenizer_in("out").template is not None) == (is_instruct and form != "raw")


def test_a_prompt_that_has_been_through_the_template_is_left_as_it_is(base):
    keys = f"model.pretrained={with_template(base)}"
    data = prepared([{"prompt": "[user]Hi<|endoftext|>[assistant]", "completion": "Yo"}], keys)
    assert data.tokenizer.decode(first_row(data)[0]).count("[user]") == 1


def test_reasoning_that_a_template_cuts_from_an_answer_is_trained_on(base):
    cutting = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    answer = "<think>Two and two.</think>4"
    data = prepared(
        [{"prompt": "?", "completion": answer}], f"model.pretrained={with_template(base, cutting)}"
    )
    ids, is_scored = first_row(data)
    assert data.tokenizer.decode(np.array(ids[1:])[is_scored].tolist()).startswith(answer)


@pytest.mark.parametrize(
    "runaway",
    [
        "{% set r = range(99999) | list %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'ab' * 9999999999 }}",
    ],
)
def test_a_runaway_template_is_refused(runaway, monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.05)
    with pytest.raises((ConfigError, DataError), match=r"has not ended after|too large"):
        chat_template.ChatTemplate({"chat_template": runaway}).render([])


@pytest.fixture(scope="module")
def overfitted(command, logged, tmp_path_factory):
    """A run with averaged weights whose best step is not its last."""
    folder = tmp_path_factory.mktemp("overfitted")
    (folder / "a.txt").write_text("ab" * 200)
    (folder / "b.txt").write_text("zyxw" * 20)
    keys = [f"data.tasks.a.val_path={folder}/b.txt", f"run_dir={folder}/run", "model.dropout=0.3"]
    keys += ["train={steps: 12, eval_every: 2, ema_decay: 0.5}", "optimizer.lr=0.03"]
    command("--data", folder / "a.txt", *TINY, *BRIEFLY, "data.seq_len=16", *keys)
    losses = logged(folder / "run", "val/loss")
    assert min(losses, key=losses.get) < 12
    return folder / "run", losses


def test_commands_take_the_best_averaged_weights_and_say_so(command, overfitted):
    run, losses = overfitted
    best, text = min(losses, key=losses.get), run.with_name("b.txt")

    def loss(*arguments):
        figures = json.loads(command("eval", *arguments, "--data", text, "--json").out)
        return pytest.approx(figures["val/loss"], rel=1e-5)

    said = f"step {best}, the best; the latest is 12"
    assert said in command("export", run, "--out", "out").err
    assert said in command("generate", run, "--max-new-tokens", 1).err
    assert loss(run) == losses[best] == loss("out")
    assert loss(run, "--checkpoint", "latest") == losses[12] == loss(run / "checkpoints/12")
    keys = ["--data", run.with_name("a.txt"), *BRIEFLY]
    assert said in command(*keys, f"model.pretrained={run}").err
    named = command(*keys, f"model.pretrained={run}/checkpoints/latest", "run_dir=other")
    assert "step 12, the latest" in named.err


def test_an_export_into_the_working_folder_keeps_that_folder(command, overfitted):
    before = Path.cwd().stat().st_ino
    command("export", overfitted[0], "--out", ".")
    assert Path("config.json").exists() and Path.cwd().stat().st_ino == before


@pytest.mark.parametrize("keys", [[], ["model={frozen_dtype: bfloat16, freeze: ['embed*']}"]])
def test_dpo_starts_at_its_reference(command, logged, overfitted, keys):
    pairs = write("p.jsonl", [{"prompt": "a", "chosen": "bab", "rejected": "zq"}] * 4)
    source = f"model.pretrained={overfitted[0]}"
    command("--data", pairs, "recipe=dpo", source, *BRIEFLY, "dpo.beta=5", *keys)
    assert logged(Path("runs/p"), "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)


def test_a_run_does_not_go_on_under_another_base_of_the_same_name(command, base, overfitted):
    keys = ["--data", write("a.jsonl", sums(9)), *BRIEFLY, "data.seq_len=16"]
    shutil.copytree(base, "one/final")
    command(*keys, "model.pretrained=one/final")
    command("export", overfitted[0], "--out", "two/final")
    Path("one").rename("moved")
    assert "model.pretrained" in command(*keys, "model.pretrained=two/final", status=2).err
    command(*keys, "model.pretrained=moved/final")


def test_a_slip_for_a_local_model_is_not_sent_to_the_hub(base, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", pytest.fail)
    shutil.copytree(base, "models/private-v2")
    with pytest.raises(ConfigError, match=r"private-v2.*hub is not asked"):
        jaxtrain.open_source("models/private-v3")


def test_a_thousand_tasks_need_few_open_files():
    resource = pytest.importorskip("resource")
    rows = [{"prompt": f"{n}", "completion": "a", "kind": f"k{n}"} for n in range(1000)]
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(list(Path("/proc/self/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 100, before[1]))
    try:
        tasks = prepared(rows, *TINY, "data.tasks.a.task_field=kind").tasks
        assert len(set(jaxtrain.TaskLoader(tasks, 1000).batch(0)["task_id"])) == 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_very_long_text_is_tokenized_in_pieces_and_keeps_its_ids(monkeypatch):
    monkeypatch.setattr("jaxtrain.data.text.passages._LONG_CHARS", 1000)
    text = " ".join(str(n * n) for n in range(9000))
    data = prepared([{"text": text}], "tokenizer.vocab_size=400", "data.pack=false")
    targets = np.concatenate([row["targets"][row["mask"]] for row in data.tasks["a"]])
    assert targets.tolist() == [*data.tokenizer.encode(text)[1:], data.tokenizer.eot_id]


def test_a_model_trained_outside_its_template_chats_outside_it(base, monkeypatch):
    keys = f"model.pretrained={with_template(base)}", "samples.format=completion"
    sampler, asked = jaxtrain.TextSampler(data := prepared(sums(9), *keys)), []
    monkeypatch.setattr(sampler, "bind", lambda _: lambda given, **_: asked.extend(given) or [])
    list(sampler.chat(None, [{"role": "user", "content": "Hi"}], None))
    assert data.tokenizer.decode(asked[0].ids) == "Hi\n"
