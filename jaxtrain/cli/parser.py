"""The command line's grammar. It imports nothing heavy, so `--help` answers at once."""

import argparse
from collections.abc import Sequence

from jaxtrain import __version__
from jaxtrain.errors import did_you_mean, printable
from jaxtrain.tools.planning.cards import CARDS

ALL_RECORDS = 2**31 - 1

_COMMANDS = {
    "init": "write a commented config to start from",
    "train": "train a model, or go on with the run in run_dir",
    "eval": "evaluate a run on its validation data, or any model on --data",
    "generate": "sample from a run or a pretrained model",
    "chat": "talk to a run or a pretrained model, a turn a line of standard input",
    "export": "write a run's model as a folder; transformers opens a language model's",
    "inspect": "show a config's data, model size and memory, or where a run stands",
    "compare": "set runs, and logs of your own loop, side by side",
    "benchmark": "time a config in jaxtrain and in PyTorch, once their loss curves agree",
    "check": "test whether this machine trains rightly, and how fast",
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The arguments, with `command`. Without a command, `train` is meant."""
    top = argparse.ArgumentParser(
        prog="jaxtrain",
        description="Trains JAX models. Without a command, the arguments are those of train.",
        epilog="To begin: jaxtrain --data FILE. For a command's options: jaxtrain COMMAND --help.",
    )
    top.add_argument("--version", action="version", version=f"jaxtrain {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=text, description=f"{text.capitalize()}.")
        for name, text in _COMMANDS.items()
    }
    parsers["init"].add_argument(
        "file", nargs="?", default="train.yaml", metavar="FILE", help="default: train.yaml"
    )
    parsers["init"].add_argument(
        "--recipe",
        dest="starter",
        default="lm",
        metavar="NAME",
        help="a built-in recipe; default: lm",
    )
    _add_config(parsers["train"])
    _add_config(parsers["inspect"])
    parsers["inspect"].epilog = "For a stored run: jaxtrain inspect RUN."
    _add_source(parsers["eval"])
    _add_evaluation(parsers["eval"])
    for name in ("eval", "inspect", "compare", "benchmark", "check"):
        parsers[name].add_argument("--json", action="store_true", help="print one JSON object")
    _add_source(parsers["generate"])
    _add_sampling(parsers["generate"])
    _add_source(parsers["chat"])
    _add_chat(parsers["chat"])
    _add_source(parsers["export"])
    _add_export(parsers["export"])
    _add_comparison(parsers["compare"])
    _add_benchmark(parsers["benchmark"])
    _add_planning(parsers["inspect"])

    first = arguments[0] if arguments else "--help"
    if first in ("-h", "--help", "--version"):
        top.parse_args([first])  # Prints and exits.
    if not (first in parsers or first.startswith("-") or "=" in first):
        top.error(
            f"{first!r} is no command.{did_you_mean(first, parsers)} The commands are "
            f"{', '.join(parsers)}. To train on a file, pass --data PATH or --config FILE."
        )
    command, rest = (first, arguments[1:]) if first in parsers else ("train", arguments)
    parser = parsers[command]
    parsed, unknown = parser.parse_known_intermixed_args(rest, argparse.Namespace(command=command))
    if unknown:
        advice = ". Set a config key as in train.steps=10." if "overrides" in parsed else ""
        parser.error(printable(f"unrecognized arguments: {' '.join(unknown)}{advice}"))
    return parsed


def _add_planning(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=int, metavar="N", help="plan memory for N devices")
    parser.add_argument(
        "--card", type=str.lower, choices=CARDS, help="compile the steps for this NVIDIA card"
    )
    parser.add_argument("--out", metavar="DIR", help="with --card, write train_step.hlo there")


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML config; every key has a default")
    parser.add_argument("--data", metavar="PATH", help="a file, folder or glob: the only task")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="sets a config key")
    _add_trust(parser)


def _add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a run folder, a model's folder or a hub name"
    )
    parser.add_argument(
        "--checkpoint", help="best, latest or a step; default: best if validated, else latest"
    )
    _add_trust(parser)


def _add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code", action="store_true", help="run the code that somebody else's run names"
    )


def _add_evaluation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", help="evaluate on all of this instead")
    add("overrides", nargs="*", metavar="key.path=value", help="a key of data or samples, say")
    add("--task", metavar="NAME", help="read --data with the fields of this task of the run")
    add("--predictions", metavar="FILE", help="write the model's answers there, as JSONL")
    add(
        "--score",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="exact_match, final_number, cer, bleu, cider, map, map50 or MODULE:FUNCTION",
    )
    add("--limit", type=int, metavar="N", help="answer only N records of each task")
    add(
        "--exact-match",
        type=int,
        nargs="?",
        const=ALL_RECORDS,
        metavar="N",
        help="also score exact match, on N records a task (all if left out; 0 for none)",
    )
    add("--harness", metavar="TASK[,TASK]", help="run these tasks of lm-evaluation-harness")
    add("--shots", type=int, metavar="N", help="with --harness, the examples before a question")
    add("--chat", action="store_true", help="with --harness, ask through the chat template")


def _add_comparison(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder, a file of eval --json, or a log")
    add("--plot", metavar="FILE", help="draw the curves, as .png, .svg or .pdf")


def _add_benchmark(parser: argparse.ArgumentParser) -> None:
    _add_config(parser)
    add = parser.add_argument
    add("--torch", metavar="MODULE:FUNCTION", help="gives your own model for PyTorch's side")
    add("--out", metavar="DIR", help="for the table and the plot; default: runs/benchmarks/NAME")
    add_timing_options(parser, sides="eager,compiled")


def add_timing_options(parser: argparse.ArgumentParser, sides: str) -> None:
    """The options that say how a benchmark measures. `sides` is the default of `--sides`."""
    add = parser.add_argument
    add("--sides", default=sides, help=f"of bare, eager, compiled and default; default: {sides}")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--padded", action="store_true", default=None, help="PyTorch pads records, one a row")
    add("--rounds", type=int, metavar="N", help="timed turns of each side")
    add("--turn", type=int, metavar="N", help="steps in a turn; default: about a second's")
    add("--check-steps", type=int, metavar="N", help="the length of the compared loss curves")
    add("--start-once", action="store_true", help="time the processes that started cold")


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="PATH", help="a new or empty folder, or a new FILE.gguf")
    add("--adapter", action="store_true", help="export the LoRA adapters alone, for PEFT")
    add(
        "--ema",
        action=argparse.BooleanOptionalAction,
        help="export the averaged weights; the default if the run has any",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "q8_0"],
        help="default: float32 for a folder and float16 for GGUF, which alone has q8_0",
    )


def _add_token_choice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--seed", type=int, default=0, metavar="N")


def _add_chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system prompt")
    add("--max-new-tokens", type=int, default=512, metavar="N", help="of an answer; default: 512")
    _add_token_choice(parser)


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="the text to continue, or to draw")
    add("--image", action="append", metavar="FILE", help="a picture to ask about; may be repeated")
    add("--max-new-tokens", type=int, metavar="N", help="default: samples.max_new_tokens, or 100")
    _add_token_choice(parser)
    add(
        "--format",
        choices=["text", "completion", "chat"],
        help="of the prompt; default: as trained",
    )
    add("--chat", dest="format", action="store_const", const="chat", help="short for --format chat")
    add("--guidance-scale", type=float, metavar="G", help="diffusion: 1 is no guidance")
    add("--steps", type=int, metavar="N", help="diffusion: the sampler's steps")
    add("--embeddings", metavar="FILE", help="latent diffusion: text embeddings, for --prompt")
    add("--encoder", metavar="MODULE:FUNCTION", help="latent diffusion: prompts to embeddings")
    add("--decoder", metavar="MODULE:FUNCTION", help="latent diffusion: latents to images")
    add("--num-samples", type=int, default=1, metavar="N")
    add("--out", metavar="DIR", help="write the samples into this folder too")
