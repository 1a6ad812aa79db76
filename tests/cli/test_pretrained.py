"""From a model that `transformers` saved, through the commands, and back into `transformers`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxtrain
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CHATS = [
    [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}]
    for n in range(8)
]
QUIET = ["train={log_every: 1, tensorboard: false}", "samples.every=0", "data.batch_size=4"]


@pytest.fixture(scope="module")
def theirs():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def load(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model, transformers.AutoTokenizer.from_pretrained(folder)

    return SimpleNamespace(torch=torch, transformers=transformers, load=load)


@pytest.fixture(scope="module")
def base(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    (folder / "tokenizer.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")
    tokenizer = theirs.transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json")
    )
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    theirs.torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = theirs.transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.3, **sizes
    )
    theirs.transformers.LlamaForCausalLM(config).bfloat16().float().save_pretrained(folder)
    lines = (json.dumps({"messages": chat}) + "\n" for chat in CHATS)
    (folder / "chats.jsonl").write_text("".join(lines))
    return folder


def their_chat_loss(theirs, folder):
    """Each answer is two characters and the end token; a newline follows, which is not scored."""
    model, tokenizer = theirs.load(folder)
    ids = tokenizer.apply_chat_template(CHATS, return_tensors="pt", return_dict=True)["input_ids"]
    end = ids[0].tolist()[::-1].index(tokenizer.eos_token_id)
    ids = ids[:, : ids.shape[1] - end]
    labels = ids.clone()
    labels[:, :-3] = -100
    return model(ids, labels=labels).loss.item()


def our_loss(command, source, data):
    results = json.loads(command("eval", source, "--data", data, "--json").out)
    return results["val/loss"], results["val/tokens"]


def test_a_lora_run_on_chats_goes_from_transformers_and_back(
    command, theirs, base, tmp_path, logged
):
    chats, run, out = base / "chats.jsonl", tmp_path / "run", tmp_path / "out"
    before = their_chat_loss(theirs, base)
    assert our_loss(command, base, chats) == (pytest.approx(before, abs=1e-4), 24)

    source = shutil.copytree(base, tmp_path / "source")
    settings = [
        *("--data", chats, f"run_dir={run}", f"model.pretrained={source}", *QUIET),
        *("model={lora: {rank: 2}, frozen_dtype: bfloat16, scan_layers: true}", "mesh.fsdp=4"),
        *(
            "data={seq_len: 64, val_fraction: 0, pack: true}",
            "optimizer={lr: 0.01, schedule: constant}",
        ),
    ]
    assert "frozen" in command(*settings, "train.steps=3").err
    shutil.rmtree(source)  # The run needs it no more.
    command(*settings, "train.steps=6")
    assert logged(run, "train/loss")[1] == pytest.approx(before, abs=1e-4)
    assert len(list(run.glob("checkpoints/frozen-*"))) == 1

    assert "llama" in command("export", run, "--out", out).out
    after = their_chat_loss(theirs, out)
    assert our_loss(command, run, chats)[0] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.1

    model, tokenizer = theirs.load(out)
    prompt = tokenizer.apply_chat_template(
        CHATS[0][:1], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    expected = tokenizer.decode(ids, skip_special_tokens=True).replace("\ufffd", "")
    sampling = ["--prompt", "0?", "--temperature", 0, "--max-new-tokens", 12]
    assert expected and command("generate", out, *sampling).out == f"0?\n{expected}\n"
    assert "not an empty folder" in command("export", run, "--out", out, status=2).err


def test_a_default_model_trained_from_scratch_opens_in_transformers(command, theirs, tmp_path):
    text = "红楼梦 is a novel, isn't it?\n" * 60
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    small = [
        "model={d_model: 16, num_layers: 1}",
        "data.seq_len=8",
        "train={steps: 3, ema_decay: 0.5}",
    ]
    command("--data", tmp_path / "a.txt", f"run_dir={tmp_path / 'run'}", *QUIET, *small)
    ours = jaxtrain.Tokenizer.from_file(tmp_path / "run").encode(text[:25])
    found = {}
    for ema in (False, True):
        command("export", tmp_path / "run", "--out", tmp_path / str(ema), *["--no-ema"] * (not ema))
        model, tokenizer = theirs.load(tmp_path / str(ema))
        assert tokenizer(text[:25])["input_ids"] == ours and tokenizer.decode(ours) == text[:25]
        found[ema] = model(theirs.torch.tensor([ours])).logits.detach().numpy()
        expected = jaxtrain.load(tmp_path / "run", ema=ema)(np.array([ours]))
        np.testing.assert_allclose(found[ema], expected, atol=1e-4)
    assert not np.allclose(found[False], found[True], atol=1e-3)


def test_a_shape_that_transformers_lacks_says_so_and_opens_again(command, tmp_path):
    data, run, out = tmp_path / "a.txt", tmp_path / "run", tmp_path / "out"
    data.write_text("to be or not to be\n" * 30)
    small = ["model={d_model: 16, num_layers: 1, activation: relu2}", "data.seq_len=8"]
    small += ["data.batch_size=8"]  # As an export is evaluated, so that both sums round alike.
    command("--data", data, f"run_dir={run}", *QUIET, *small, "train.steps=1")
    assert "no averaged weights" in command("export", run, "--out", out, "--ema", status=2).err
    assert "only jaxtrain opens it" in command("export", run, "--out", out).out
    assert our_loss(command, out, data) == our_loss(command, run, data)
    refusal = command("--data", data, f"model.pretrained={out}", "model.num_layers=2", status=2)
    assert "model.num_layers is 2, not 1" in refusal.err


@pytest.mark.parametrize(
    "status, message", [(404, "Check the spelling"), (None, "Check the network")]
)
def test_a_wrong_name_and_no_network_are_told_apart(command, monkeypatch, status, message):
    def download(name, **options):
        error = OSError("failed")
        error.response = status and SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert message in command("generate", "some/model", status=2).err


def test_another_family_is_refused_by_name(command, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "'bert'" in command("generate", tmp_path, status=2).err


def test_inspect_plans_a_7b_model_for_a_pod_that_is_not_there(command, tmp_path):
    np.arange(5_000_000, dtype=np.uint16).__mod__(32_000).tofile(tmp_path / "tokens.bin")
    config = Path(__file__).parents[2] / "configs/llama_7b.yaml"
    arguments = ["inspect", "--config", config, "--data", tmp_path / "tokens.bin", "--json"]
    report = json.loads(command(*arguments, "--devices", 128).out)
    count = 2 * 32_000 * 4096 + 4096 + 32 * (4 * 4096**2 + 3 * 4096 * 11_008 + 2 * 4096)
    assert report["parameters"] == {"trained": count, "frozen": 0}
    assert report["mesh"] == {"data": 2, "fsdp": 64, "tensor": 1}
    assert report["bytes_per_device"]["parameters"] == 4 * count / 64
    assert "such as 960 or 1152" in command(*arguments, "--devices", 192, status=2).err
