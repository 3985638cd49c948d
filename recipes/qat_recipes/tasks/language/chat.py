"""A conversation as the tokenizer's chat template writes it, with a loss on the replies only."""

import json
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from qat_recipes.tasks.language.conversations import Conversation, Message
from qat_recipes.tasks.language.encoding import Row

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Stands in for a message's content, to show where a template puts it.
_MARK = "QATMARK"


def rows_of(conversation: Conversation, tokenizer: Any) -> list[list[int]]:
    """One row of tokens, in which each reply follows the prompt that it would have when served.

    A template that rewrites earlier turns, as by dropping their reasoning, starts a row each time.
    """
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("chat messages need a model whose tokenizer has a chat template")
    template = _Template(tokenizer, conversation.tools)
    messages = template.accepted(conversation.messages)
    rows: list[Row] = []
    for number, message in enumerate(messages):
        if number and message["role"] == "assistant" and message["weight"]:
            prompt, whole = template.around_reply(messages[:number], message)
            if not (rows and rows[-1].leads_to(prompt)):
                rows.append(Row(tokenizer))
            rows[-1].extend_to(prompt, has_loss=False)
            rows[-1].extend_to(whole, has_loss=True)
    if not rows:
        raise ValueError(
            'a conversation needs a reply with the role "assistant" and no weight of 0'
        )
    return [row.tokens for row in rows]


class _Template:
    def __init__(self, tokenizer: Any, tools: list[Any] | None) -> None:
        self.tokenizer, self.tools = tokenizer, tools

    def render(self, messages: list[Message], prompting: bool = False) -> str:
        options: dict[str, Any] = {"tools": self.tools, "add_generation_prompt": prompting}
        if all(message["content"] is not None for message in messages):
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        # That method drops a content of None, by which DeepSeek-R1's template knows a call.
        options["chat_template"] = self.tokenizer.get_chat_template(None, self.tools)
        options |= self.tokenizer.special_tokens_map
        return render_jinja_template([messages], **options)[0][0]

    def accepted(self, messages: list[Message]) -> list[Message]:
        """The messages in a form that the template writes in full. Templates drop what is not."""
        source = str(self.tokenizer.chat_template)
        for role in (message["role"] for message in messages if message["role"] not in _ROLES):
            if f"'{role}'" not in source and f'"{role}"' not in source:
                raise ValueError(f"the role {role!r} is none of system, user, assistant and tool")
        if any("tool_calls" in message for message in messages):
            messages = self._with_calls_written(messages)
        marks = {n: f"{_MARK}{n}." for n, m in enumerate(messages) if "tool_calls" not in m}
        marked = [m | {"content": marks.get(n, m["content"])} for n, m in enumerate(messages)]
        text = self.render(marked)
        # Some templates write the system's message only while they wait for a reply.
        if any(mark not in text for mark in marks.values()) and marked[1:]:
            text += self.render(marked[:-1], prompting=True)
        if lost := [number for number, mark in marks.items() if mark not in text]:
            role = messages[lost[0]]["role"]
            raise ValueError(f"the model's chat template leaves out message {lost[0] + 1} ({role})")
        if self.tools and self.render(marked) == _Template(self.tokenizer, None).render(marked):
            raise ValueError(
                'the model\'s chat template leaves out "tools"; describe them in a system '
                "message instead, or use a model whose template takes tools"
            )
        return messages

    def around_reply(self, history: list[Message], reply: Message) -> tuple[str, str]:
        """The text before the reply, and that text with the reply after it."""
        prompt, whole = self.render(history, prompting=True), self.render([*history, reply])
        reasoning, closed, _ = (reply["content"] or "").partition("</think>")
        lacks_reasoning = closed and reasoning.replace("<think>", "").strip() not in whole
        if whole.startswith(prompt) and not lacks_reasoning:
            return prompt, whole
        marked = self.render([*history, reply | {"content": _MARK}])
        if lacks_reasoning:  # DeepSeek's templates cut it even from the last reply
            whole = marked.replace(_MARK, reply["content"])
            if not whole.startswith(prompt) or prompt.rstrip().endswith("</think>"):
                raise ValueError(
                    "the model's chat template leaves out a reply's reasoning; start the reply "
                    f"as the template does, which ends its prompt with {prompt[-30:]!r}"
                )
            return prompt, whole
        # The prompt may end with an opening, such as <think>, that a written reply lacks.
        shared = _shared_start(prompt, whole, marked)
        if len(shared) >= len(_shared_start(prompt, self.render(history))):
            return shared, whole
        # Or the template may write the history in another way once a reply follows.
        head, found, _ = marked.partition(_MARK)
        if not (found and whole.startswith(head)) or "tool_calls" in reply:
            raise ValueError(
                "the chat template does not put a reply after its own prompt, so replies "
                "cannot be found"
            )
        return prompt, prompt + whole.removeprefix(head)

    def _with_calls_written(self, messages: list[Message]) -> list[Message]:
        """Templates differ: arguments as a mapping or as JSON, and no content as "" or as None."""
        refusal = ""
        for as_json, blank in ((False, ""), (True, ""), (False, None), (True, None)):
            form = [_respelled(message, as_json, blank) for message in messages]
            try:
                if all(self._writes_calls(form[: n + 1]) for n in range(len(form))):
                    return form
            except (TypeError, jinja2.UndefinedError):
                continue  # it added a mapping or None to a string
            except jinja2.TemplateError as error:
                if blank is not None:  # many refuse None, whatever the cause is
                    refusal = f"the model's chat template refuses it: {error}"
        raise ValueError(
            refusal
            or 'the model\'s chat template leaves out "tool_calls"; write them in the content '
            "instead, or use a model whose template takes tools"
        )

    def _writes_calls(self, messages: list[Message]) -> bool:
        *history, last = messages
        if not (calls := last.get("tool_calls")):
            return True
        marked = [
            call | {"function": call["function"] | {"name": f"{_MARK}{number}."}}
            for number, call in enumerate(calls)
        ]
        text = self.render([*history, last | {"tool_calls": marked}])
        # A template that expects JSON prints a mapping as Python does.
        mappings = [a for call in calls if isinstance(a := call["function"]["arguments"], dict)]
        return all(call["function"]["name"] in text for call in marked) and not any(
            mapping and repr(mapping) in text.partition(_MARK)[2] for mapping in mappings
        )


def _shared_start(*texts: str) -> str:
    differing = (n for n, letters in enumerate(zip(*texts, strict=False)) if len(set(letters)) > 1)
    return texts[0][: next(differing, min(map(len, texts)))]


def _respelled(message: Message, as_json: bool, blank: str | None) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        spelled = json.dumps(arguments, ensure_ascii=False) if as_json else arguments
        calls.append(call | {"function": call["function"] | {"arguments": spelled}})
    return message | {"content": message["content"] or blank, "tool_calls": calls}
