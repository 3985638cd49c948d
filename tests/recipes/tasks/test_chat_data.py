"""Conversations, in each form and under each kind of chat template."""

import json
import shutil
from itertools import groupby

import pandas as pd
import pytest
import transformers
from transformers import ByT5Tokenizer

from qat_recipes.tasks.language.sources import Source
from qat_recipes.tasks.language.windows import Windows

PROMPT = "{{ 'a:' if add_generation_prompt }}"
PLAIN = "{% for m in messages %}{{ m.role[0] + ':' + m.content }};{% endfor %}" + PROMPT
TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %};{% endfor %}" + PROMPT
)
# Opens a reply with <think>, cuts all reasoning, and takes calls as strings beside a null content.
DEEPSEEK = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ '<call>' + c.function.name + c.function.arguments }}{% endfor %}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %};{% endfor %}"
    "{{ 'a:<think>' if add_generation_prompt }}"
)
CLOSED = PLAIN + "{{ eos_token if not add_generation_prompt }}"
SYSTEM_LAST = (
    "{% for m in messages[1:] %}{{ m.role[0] }}:"
    "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }};{% endfor %}"
    + PROMPT
)
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def turns(*said):
    return [{"role": ROLES[text[0]], "content": text[2:]} for text in said]


def load(path, tokenizer, length=200):
    return Windows(Source(str(path), tokenizer, ()), length, whole_only=True)


def shown(data):
    """Each row's text, with « and » around what has a loss."""

    def show(row):
        size = row["attention_mask"].sum()
        pairs = zip(row["input_ids"][:size].tolist(), row["labels"].tolist(), strict=False)
        for has_loss, part in groupby(pairs, lambda pair: pair[1] >= 0):
            text = "".join("$" if token == 1 else chr(token - 3) for token, _ in part)
            yield f"«{text}»" if has_loss else text

    return ["".join(show(row)) for row in data]


@pytest.fixture
def read(tmp_path):
    def read(template, *records, length=200):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        return load(
            tmp_path / "a.jsonl", ByT5Tokenizer(extra_ids=0, chat_template=template), length
        )

    return read


PARTS = [{"type": "text", "text": "q\n\n"}, {"type": "text", "text": "r"}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*turns("s:v"), {"role": "User", "content": PARTS}, *turns("a:x")]},
        {"system": "v", "instruction": "q", "input": "r", "output": "x"},
        {"system": "v", "instruction": "q", "context": "r", "response": "x"},
        {"prompt": turns("s:v", "u:q\n\nr"), "completion": turns("a:x")},
        {"messages": json.dumps(turns("s:v", "u:q\n\nr", "a:x")), "text": None},
        {
            "system": "v",
            "conversations": [{"from": "human", "value": "q\n\nr"}, {"from": "gpt", "value": "x"}],
        },
    ],
)
def test_each_form_of_a_conversation_gives_the_same_row(read, record):
    assert shown(read(PLAIN, record)) == ["s:v;u:q\n\nr;a:«x;»"]


def test_only_what_should_be_learned_has_a_loss(read):
    messages = turns("u:q", "a:bad", "u:no", "a:good")
    as_prompt = {"prompt": turns("u:q", "a:bad", "u:no"), "completion": messages[3:]}
    messages[1]["weight"] = 0
    data = read(PLAIN, {"messages": messages}, as_prompt, {"prompt": "1+1=", "completion": "2"})
    assert shown(data) == ["u:q;a:bad;u:no;a:«good;»"] * 2 + ["1+1=«2$»"]


def calling(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [*turns("u:q"), reply, *turns("t:21", "a:x")]


@pytest.mark.parametrize("arguments", ['{"k": 1}', {"k": 1}])
@pytest.mark.parametrize(
    ("template", "tools", "expected"),
    [
        (TOOLS, [{"name": "f"}], '[{"name": "f"}]u:q;a:«f{"k": 1};»t:21;a:«x;»'),
        (TOOLS.replace("arguments | tojson", "arguments"), None, 'u:q;a:«f{"k": 1};»t:21;a:«x;»'),
        (DEEPSEEK, None, 'u:q;a:«<call>f{"k": 1};»t:21;a:«x;»'),
    ],
)
def test_tools_and_their_calls_reach_the_template(read, arguments, template, tools, expected):
    assert shown(read(template, {"messages": calling(arguments), "tools": tools})) == [expected]


def test_parquet_adds_no_nulls_to_tools_or_calls(read, tmp_path):
    records = [{"messages": calling({key: "v"}), "tools": [{key: "t"}]} for key in "kl"]
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    data = load(tmp_path / "a.parquet", ByT5Tokenizer(extra_ids=0, chat_template=TOOLS))
    assert data.digest == read(TOOLS, *records).digest


@pytest.mark.parametrize(
    ("template", "said", "expected"),
    [
        (DEEPSEEK, ["u:q", "a:<b>", "u:r", "a:y"], ["u:q;a:«<b>;»u:r;a:«y;»"]),
        (
            DEEPSEEK,
            ["u:q", "a:<think>hm</think>x", "u:r", "a:<think>so</think>y"],
            ["u:q;a:<think>«hm</think>x;»", "u:q;a:x;u:r;a:<think>«so</think>y;»"],
        ),
        (CLOSED, ["u:q", "a:x", "u:r", "a:y"], ["u:q;a:«x;»u:r;a:«y;$»"]),
        (SYSTEM_LAST, ["s:v", "u:q", "a:x"], ["u:vq;a:«x;»"]),
    ],
)
def test_each_reply_follows_the_prompt_that_it_has_when_served(read, template, said, expected):
    assert shown(read(template, {"messages": turns(*said)})) == expected


def test_a_reply_gains_no_leading_space_and_a_row_no_second_bos(tmp_path):
    vocabulary = {token: n for n, token in enumerate(["<unk>", "<s>", "</s>", *"▁ua:;qx"])}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}" + PLAIN
    messages = turns("u:q", "a:x", "u:q", "a:x")
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    row = load(tmp_path / "a.jsonl", tokenizer)[0]
    expected = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert row["input_ids"][row["attention_mask"] == 1].tolist() == expected


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (PLAIN, {"messages": turns("u:q", "a:x"), "tools": [{"name": "f"}]}, 'leaves out "tools"'),
        (PLAIN, {"messages": calling({})}, 'leaves out "tool_calls"'),
        (
            PLAIN.replace("messages", "messages if m.role != 'system'"),
            {"messages": turns("s:v", "u:q", "a:x")},
            r"leaves out message 1 \(system\)",
        ),
        (DEEPSEEK, {"messages": turns("u:q", "a:hm</think>x")}, "leaves out a reply's reasoning"),
        (PLAIN, {"messages": [{"role": "asistant", "content": "x"}]}, "the role 'asistant'"),
        (PLAIN, {"messages": [{"role": "assistant", "content": None}]}, "null only beside tool"),
        (
            PLAIN,
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "only parts with",
        ),
        (PLAIN, {"messages": [turns("a:x")[0] | {"weight": 0.5}]}, "must be 0 or 1; got 0.5"),
    ],
)
def test_nothing_is_dropped_from_a_conversation_unseen(read, template, record, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 1: .*{message}"):
        read(template, record)


def test_a_conversation_is_whole_in_its_own_row_or_is_counted_as_left_out(read):
    records = [{"messages": turns(f"u:{'q' * size}", "a:x")} for size in (1, 4, 3)]
    data = read(PLAIN, *records, length=10)
    assert shown(data) == ["u:q;a:«x;»", "u:qqq;a:«x;»"]
    assert data.describe() == (
        "1 file, 3 records, 18 tokens, 4 with a loss, in 2 rows; 1 of 3 conversations did not "
        "fit in --seq-len 10 and are left out (the longest has 11 tokens)"
    )
    with pytest.raises(ValueError, match="fits in --seq-len 7; the longest has 11 tokens"):
        read(PLAIN, *records, length=7)


def test_a_run_learns_replies_and_says_what_it_read(command, inputs, tmp_path, capsys):
    shutil.copytree(inputs / "model", tmp_path / "model")
    ByT5Tokenizer(extra_ids=0, chat_template=PLAIN).save_pretrained(tmp_path / "model")
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"instruction": "q" * n, "output": "yes"} for n in range(1, 9)]))
    loss = command("train", model=tmp_path / "model", train=path, eval=path)["loss"]
    assert loss["qat"] < 0.8 * loss["direct_cast"]
    assert "--train: 1 file, 8 records, 108 tokens, 32 with a loss" in capsys.readouterr().err
