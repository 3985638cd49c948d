"""The forms in which people store conversations, as the messages that chat templates take."""

import json
from typing import Any, NamedTuple, TypeAlias

Message: TypeAlias = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}


class Conversation(NamedTuple):
    """Messages, each with a `role`, a `content` string and a `weight`, and the tools on offer."""

    messages: list[Message]
    tools: list[Any] | None


def conversation_of(record: dict[str, Any]) -> Conversation:
    """From OpenAI's messages, ShareGPT, Alpaca, or lists of messages as prompt and completion."""
    if turns := record.get("messages", record.get("conversations")):
        messages = _messages(turns)
    elif "prompt" in record and "completion" in record:
        messages = [message | {"weight": 0} for message in _messages(record["prompt"])]
        messages += _messages(record["completion"])
    elif "instruction" in record and ("output" in record or "response" in record):
        messages = _alpaca(record)
    else:
        raise ValueError(
            'a record must have "text"; "messages" or "conversations"; "prompt" and '
            f'"completion"; or "instruction" and "output". It has {", ".join(record) or "nothing"}'
        )
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": record["system"]}))
    tools = _list(record.get("tools") or record.get("functions") or [], "tools")
    return Conversation(messages, tools or None)


def _alpaca(record: dict[str, Any]) -> list[Message]:
    asked = (record["instruction"], record.get("input", record.get("context")))
    pairs = [
        *_list(record.get("history") or [], "history"),
        [
            "\n\n".join(filter(None, map(_text, asked))),
            record.get("output", record.get("response")),
        ],
    ]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError('"history" must be a list of pairs, each a question and its reply')
    return [
        _message({"role": role, "content": content})
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _messages(turns: Any) -> list[Message]:
    if not (messages := [_message(turn) for turn in _list(turns, "messages")]):
        raise ValueError("a list of messages is empty")
    return messages


def _message(turn: Any) -> Message:
    given = turn.items() if isinstance(turn, dict) else ()
    message = {key: value for key, value in given if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    has_content = message.keys() & {"content", "value"}
    has_calls = message.get("tool_calls") or message.get("function_call")
    if not (isinstance(role, str) and (has_content or has_calls)):
        raise ValueError(
            'each message must have a "role" and a "content" (or "from" and "value"), which may '
            f"be null only beside tool calls; got {turn!r:.60}"
        )
    role, content = role.strip().lower(), _text(message.pop("content", message.pop("value", None)))
    if role == "function_call":  # ShareGPT's form
        role, content, message["function_call"] = "assistant", "", _parsed(content, role)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls:  # templates look for the key, and not at its value
        calls = [calls] if isinstance(calls, dict) else _list(calls, "tool_calls")
        message["tool_calls"] = [_call(call) for call in calls]
    if (weight := message.get("weight", 1)) not in (0, 1, "0", "1"):
        raise ValueError(f'"weight" must be 0 or 1; got {weight!r}')
    message["weight"] = int(weight)
    return {"role": _ROLES.get(role, role), "content": content, **message}


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError('each tool call must have a function with a "name"')
    arguments = _parsed(function.get("arguments") or {}, "arguments")
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError(f"a message's content must be a string or a list; got {content!r:.60}")
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise ValueError(f"only parts with text can be trained on; got {part!r:.60}")
    return "".join(part["text"] for part in content)


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(value := _parsed(value, name), list):
        raise ValueError(f'"{name}" must be a list; got {value!r:.60}')
    return [_parsed(item, name) for item in value]


def _parsed(value: Any, name: str) -> Any:
    """Tables hold what is nested as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'"{name}" is not valid JSON ({error}): {value!r:.60}') from None
