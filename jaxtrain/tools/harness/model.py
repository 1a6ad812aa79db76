"""A language model as the harness wants one, with the conventions of its `transformers` backend."""

import collections
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxtrain.data.tokenizer.chat_template import PLACEHOLDER, ChatTemplate, Message
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.models.lm.generate import generate
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.tools.harness.likelihoods import Pair, log_likelihoods
from jaxtrain.training.progress_lines import with_progress

logger = logging.getLogger(__name__)

_GENERATED_ROWS = 16
_GENERATION_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


class HarnessModel(TemplateLM):
    """Answers the harness's three kinds of request. `template` serves it if it asks for chats."""

    tokenizer_name = "jaxtrain"

    def __init__(
        self, model: Transformer, tokenizer: Tokenizer, template: ChatTemplate | None = None
    ) -> None:
        super().__init__()
        self._model, self._tokenizer, self._template = model, tokenizer, template
        self._max_len = model.config.max_len
        self._start_text = tokenizer.settings.get("bos_token") or tokenizer.eot_text
        self._added_ids = tokenizer.encode(tokenizer.prefix)
        added = json.loads(tokenizer.to_json())["added_tokens"]
        self._special_ids = {token["id"] for token in added if token["special"]}

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eot_id

    @property
    def prefix_token_id(self) -> int:
        """What stands for an empty context: the start token, or else the end-of-text token."""
        if not self._start_text:
            raise DataError(
                "This task scores text that has no context, which takes a start or an end-of-text "
                "token. The model's tokenizer has neither; choose another task."
            )
        return self._tokenizer.encode(self._start_text)[-1]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """The text's ids, after any start token that the tokenizer adds and the text lacks."""
        if add_special_tokens is None:
            add_special_tokens = not (self._start_text and string.startswith(self._start_text))
        return (self._added_ids if add_special_tokens else []) + self._tokenizer.encode(string)

    def apply_chat_template(
        self, chat_history: Sequence[Message], add_generation_prompt: bool = True
    ) -> str:
        """The chat's text, up to the next answer, or else with its last turn left open."""
        assert self._template
        if add_generation_prompt:
            return self._template.render(chat_history, cue=True)
        *earlier, last = chat_history
        marked = {**last, "content": f"{last['content']}{PLACEHOLDER} "}
        text, _, rest = self._template.render([*earlier, marked]).rpartition(PLACEHOLDER)
        return text if rest.startswith(" ") else text.rstrip()  # The template may trim a turn.

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        for (_context, text), _ids, continuation in requests:
            if not 0 < len(continuation) <= self._max_len:
                raise DataError(
                    f"The task's answer {text!r:.60} adds {len(continuation):,} tokens to its "
                    f"context, but this model can score 1 to {self._max_len:,}."
                )
        # A context of nothing but space has no tokens: the harness moves space to the answer.
        pairs = [(context or [self.prefix_token_id], ids) for _texts, context, ids in requests]
        self._warn_of_cuts([len(a) + len(b) - 1 for a, b in pairs], self._max_len)
        return self._scores(pairs)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Each text's log-likelihood, in windows of the model's length. Each token counts once."""
        owners, pairs = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self._max_len, 1):
                owners.append(index)
                pairs.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, (total, _) in zip(owners, self._scores(pairs), strict=True):
            totals[index] += total
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """What the model writes after each context, up to one of the request's `until` texts."""
        by_options: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for index, request in enumerate(requests):
            context, options = request.args
            by_options[json.dumps(options, sort_keys=True)][index] = context
        answers = (
            answer
            for options, contexts in by_options.items()
            for answer in self._answers(contexts, normalize_gen_kwargs(json.loads(options)))
        )
        texts = dict(with_progress(answers, "Requests answered", len(requests)))
        return [texts[index] for index in range(len(requests))]

    def _scores(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        found = with_progress(log_likelihoods(self._model, pairs), "Requests scored", len(pairs))
        return [(total, is_greedy) for _, total, is_greedy in sorted(found)]

    def _answers(
        self, contexts: Mapping[int, str], options: Mapping[str, Any]
    ) -> Iterator[tuple[int, str]]:
        """Yields each context's index and answer. Prompts of like length share a batch."""
        if unused := sorted(options.keys() - _GENERATION_OPTIONS):
            logger.warning("These generation_kwargs are not used: %s", one_line(", ".join(unused)))
        if (room := self._max_len - options["max_gen_toks"]) < 1:
            raise ConfigError(
                f"The task allows answers of {options['max_gen_toks']:,} tokens, which leaves no "
                f"room for a prompt in the model's {self._max_len:,}. Give a task file with a "
                "lower generation_kwargs.max_gen_toks."
            )
        ids = {i: self.tok_encode(text) or [self.prefix_token_id] for i, text in contexts.items()}
        self._warn_of_cuts([len(prompt) for prompt in ids.values()], room)
        order, rows = sorted(ids, key=lambda i: -len(ids[i])), min(len(ids), _GENERATED_ROWS)
        for start in range(0, len(order), rows):
            chosen = order[start : start + rows]
            prompts = [ids[index][-room:] for index in chosen]
            written = self._write(prompts, rows, options, jax.random.key(chosen[0]))
            for index, tokens in zip(chosen, written, strict=True):
                text = self._tokenizer.decode(t for t in tokens if t not in self._special_ids)
                yield index, postprocess_generated_text(text, options["until"], None)

    def _write(
        self, prompts: list[list[int]], rows: int, options: Mapping[str, Any], key: jax.Array
    ) -> list[list[int]]:
        """The ids that follow each prompt. The batch is filled to `rows`, so it compiles once."""
        sampling = {"temperature": 0.0}
        if options["do_sample"]:
            sampling = {name: options[name] for name in ("top_k", "top_p") if options.get(name)}
            sampling["temperature"] = float(options.get("temperature", 1))
        steps = generate(
            self._model,
            prompts + prompts[:1] * (rows - len(prompts)),
            max_new_tokens=options["max_gen_toks"],
            key=key,
            stop_ids=self._tokenizer.stop_ids,
            vocab_limit=self._tokenizer.vocab_size,
            **sampling,  # type: ignore[arg-type]
        )
        ends = [text for text in options["until"] if text]
        written, running = [list[int]() for _ in prompts], set(range(len(prompts)))
        for tokens in steps:
            running = {row for row in running if tokens[row] >= 0}
            for row in list(running):
                written[row].append(int(tokens[row]))
                text = self._tokenizer.decode(written[row])
                if any(end in text for end in ends):
                    running.remove(row)
            if not running:
                break
        return written

    def _warn_of_cuts(self, lengths: Sequence[int], limit: int) -> None:
        if count := sum(length > limit for length in lengths):
            logger.warning(
                "%d of %d prompts lose their start, to fit the model's %d tokens.",
                *(count, len(lengths), self._max_len),
            )
