"""A language model's answer to a chat, for `jaxtrain chat`."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import jax

from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.recipes.lm.samples import TextSampler, continue_ids, encode_chat_prompt, encode_prompt

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, str]]


class ChatSampler(TextSampler):
    """A `TextSampler` that can chat too."""

    def chat(self, model: Transformer, messages: Messages, key: jax.Array) -> Iterator[str]:
        """The answer to the last of `messages`, in pieces, as the model writes it."""
        tokenizer, options = self._tokenizer(), self.config.samples
        knows_chats = options.format == "chat" or "chat_template" in tokenizer.settings
        is_first_turn = not any(message["role"] == "assistant" for message in messages)
        if not knows_chats and options.format == "completion":
            if messages[0]["role"] == "system":
                raise ConfigError("This model was trained on prompts alone. Leave --system out.")
            if is_first_turn:
                logger.warning("This model was trained on single prompts, so it gets no history.")
            ids = encode_prompt(tokenizer, messages[-1]["content"], "completion")
        else:
            if not knows_chats and is_first_turn:
                logger.warning("This model knows no chats, so it may only go on with the text.")
            ids = self._fitting_ids(messages, model.config.max_len)

        written = []

        def tokens() -> Iterator[int]:
            for (token,) in continue_ids(model, tokenizer, [ids], key, options):
                written.append(token)
                yield int(token)

        yield from tokenizer.stream(tokens(), context=ids)
        if len(written) == options.max_new_tokens:
            logger.warning("The answer is cut at %d tokens (--max-new-tokens).", len(written))

    def _fitting_ids(self, messages: Messages, max_len: int) -> list[int]:
        """The prompt, without as many of the oldest questions and answers as do not fit."""
        system = [message for message in messages if message["role"] == "system"]
        turns = messages[len(system) :]
        ids = encode_chat_prompt(self._tokenizer(), messages)
        if len(ids) >= max_len:
            logger.warning("The chat is past the model's %d tokens; its oldest part goes.", max_len)
        while len(ids) >= max_len and len(turns) > 1:
            turns = turns[2:]
            ids = encode_chat_prompt(self._tokenizer(), [*system, *turns])
        return ids
