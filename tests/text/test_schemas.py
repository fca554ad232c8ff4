"""The usual layouts of fine-tuning data come through whole, and what does not is counted."""

import json
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from support.chat_templates import (
    TOOLS,
    assistant,
    call,
    result,
    source_of,
    tokenizer_for,
    user,
)
from support.skipping import needs_member_order
from support.texts import arrow_pipe, run, target_runs

pytestmark = pytest.mark.filterwarnings("error::shardpipe.errors.ShardpipeWarning")

SYSTEM = {"role": "system", "content": "S"}
PLAIN = [user("Q"), assistant("A")]
ALPACA = "### Instruction:\nQ\n\n### Response:\nA"


def qwen():
    return tokenizer_for(source_of("qwen2_5"))


def speakers(*turns):
    return [{"from": who, "value": what} for who, what in turns]


def templated(pipe):
    return run(pipe.tokenize_chat(qwen(), labels=True))[0]


LAYOUTS = [
    ({"instruction": "Q", "response": "A"}, ALPACA, PLAIN),
    ({"prompt": "Q", "response": "A"}, ALPACA, PLAIN),
    ({"Input": "Q", "Output": "A"}, ALPACA, PLAIN),
    ({"question": "Q", "answer": "A"}, ALPACA, PLAIN),
    ({"prompt": "Q", "completion": "A"}, "QA", PLAIN),
    ({"prompt": PLAIN[:1], "completion": PLAIN[1:]}, "User: Q\nAssistant: A\n", PLAIN),
    ({"prompt": json.dumps(PLAIN[:1]), "completion": "A"}, "User: Q\nAssistant: A\n", PLAIN),
    ({"conversation": PLAIN, "conversation_id": "7"}, "User: Q\nAssistant: A\n", PLAIN),
    ({"messages": PLAIN, "prompt": "Q"}, "User: Q\nAssistant: A\n", PLAIN),
    (
        {"instruction": "Q", "context": "C", "response": "A", "category": "closed_qa"},
        "### Instruction:\nQ\n\n### Input:\nC\n\n### Response:\nA",
        [user("Q\n\nC"), assistant("A")],
    ),
    (
        {"instruction": "Q", "input": "", "output": "A", "system": "S", "history": [["H", "I"]]},
        f"### System:\nS\n\n### Instruction:\nH\n\n### Response:\nI\n\n{ALPACA}",
        [SYSTEM, user("H"), assistant("I"), *PLAIN],
    ),
    (
        {"system": "S", "question": "Q", "response": "A"},
        "### System:\nS\n\n### Question:\nQ\n\n### Response:\nA",
        [SYSTEM, *PLAIN],
    ),
    (
        {"conversations": speakers(("human", "Q"), ("gpt", "A")), "system": "S", "tools": ""},
        "System: S\nUser: Q\nAssistant: A\n",
        [SYSTEM, *PLAIN],
    ),
    (
        {"messages": [user([{"type": "text", "value": "Q"}]), assistant(None, refusal="A")]},
        "User: Q\nAssistant: A\n",
        PLAIN,
    ),
    (
        {
            "messages": [
                {"role": "developer", "content": "S"},
                user("Q"),
                {"role": "model", "parts": ["A"]},
            ]
        },
        "Developer: S\nUser: Q\nModel: A\n",
        [SYSTEM, *PLAIN],
    ),
]


@pytest.mark.parametrize(("record", "text", "messages"), LAYOUTS)
def test_a_layout_comes_through_whole_and_with_no_warning(record, text, messages):
    pipe = sp.from_iterable([record])
    (row,), report = run(pipe.to_text(labels=True))
    assert (row["text"], report.notes) == (text, {})
    start, end = row["target_spans"][-1]
    assert text[start:end].strip() == "A"
    assert templated(pipe) == templated(sp.from_iterable([{"messages": messages}]))


def test_the_turns_of_the_assistant_inside_a_prompt_are_no_targets():
    record = {"prompt": [*PLAIN, user("More")], "completion": [assistant("B")]}
    (row,) = templated(sp.from_iterable([record]))
    assert target_runs(row, qwen()) == ["B<|im_end|>"]


FUNCTION = {"name": "tide", "arguments": {"port": "Oban"}}
AS_TEXT = {"name": "tide", "arguments": '{"port":"Oban"}'}
CALLING = [user("Q"), assistant("", tool_calls=[call("tide", port="Oban")]), result("R"), PLAIN[1]]
SHAREGPT = (
    ("human", "Q"),
    ("function_call", json.dumps(FUNCTION)),
    ("observation", "R"),
    ("gpt", "A"),
)
WITH_TOOLS = [
    {"conversations": speakers(*SHAREGPT), "tools": json.dumps(TOOLS)},
    {
        "messages": [
            *(user("Q"), assistant(None, function_call=AS_TEXT)),
            *({"role": "function", "name": "tide", "content": "R"}, PLAIN[1]),
        ],
        "functions": [tool["function"] for tool in TOOLS],
    },
    {
        "messages": [
            user("Q"),
            {
                "role": "assistant",
                "tool_calls": [{"id": "c", "type": "function", "function": AS_TEXT}],
            },
            *(result("R"), assistant("A", weight=1)),
        ],
        "tools": TOOLS,
        "parallel_tool_calls": False,
    },
]


@pytest.mark.parametrize("record", WITH_TOOLS)
def test_tool_calls_are_targets_however_a_file_spells_them(record):
    pipe = sp.from_iterable([record])
    assert templated(pipe) == templated(sp.from_iterable([{"messages": CALLING, "tools": TOOLS}]))
    ((text, spans),) = (row.values() for row in pipe.to_text(labels=True))
    assert [text[start:end] for start, end in spans] == [f"{json.dumps(FUNCTION)}\n", "A\n"]
    assert text.startswith(f"Tools: {json.dumps(TOOLS)}\n") and ": R\n" in text


@needs_member_order
def test_the_nulls_that_parquet_pads_with_are_left_out_but_a_written_null_stays(tmp_path):
    calls = call("tide", port="Oban"), call("timer", minutes=5)
    records = [
        {"messages": [user("Q"), assistant("", tool_calls=[each])], "tools": [tool]}
        for each, tool in zip(calls, TOOLS, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    expected = templated(sp.from_iterable(records))
    assert templated(sp.read_corpus(tmp_path / "a.parquet")) == expected
    assert templated(sp.read_files(tmp_path / "a.parquet").map(dict)) == expected
    record = {"messages": [user("Q"), assistant("", tool_calls=[call("tide", port=None)])]}
    assert '{"port": null}' in target_runs(templated(sp.from_iterable([record]))[0], qwen())[0]


@pytest.mark.parametrize(
    "message",
    [
        assistant("", tool_calls=[{"function": {"name": "tide", "arguments": "{cut"}}]),
        assistant("", tool_calls=[{"function": {"arguments": {}}}]),
        assistant([{"type": "text", "body": "A"}]),
        assistant([{"type": "tool_use", "name": "tide", "input": {}}]),
    ],
)
def test_a_message_that_cannot_be_read_whole_is_a_reject(message):
    pipe = sp.from_iterable([{"messages": [user("Q"), message]}])
    for stages in pipe.to_text(), pipe.tokenize_chat(qwen()):
        assert run(stages)[1].rejected == {"bad_text": 1}


@pytest.mark.parametrize(
    ("record", "part"),
    [
        ({"instruction": "Q", "output": "A", "explanation": "E", "id": "7"}, "field 'explanation'"),
        ({"question": "Q", "answer": "A", "choices": ["A", "B"]}, "field 'choices'"),
        ({"instruction": "Q", "input": "N", "context": "C", "output": "A"}, "field 'context'"),
        ({"messages": [SYSTEM, *PLAIN], "system": "Other"}, "field 'system'"),
        ({"messages": [{**user("Q"), "name": "Ann"}, PLAIN[1]]}, "message key 'name'"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "message key 'weight'"),
        ({"messages": [user("Q"), assistant("A", thinking="T")]}, "message key 'thinking'"),
        ({"messages": [user([{"type": "image_url"}, "Q"]), PLAIN[1]]}, "message part 'image_url'"),
        ({"prompt": "Q", "completion": "A", "label": False}, "label that marks the answer as bad"),
    ],
)
def test_what_is_left_out_is_counted(record, part):
    pipe = sp.from_iterable([record, {"messages": PLAIN}, record])
    for stages in pipe.to_text(), pipe.tokenize_chat(qwen()):
        with pytest.warns(sp.ShardpipeWarning, match=part):
            assert run(stages)[1].notes == {f"unused {part}": 2}


def test_tools_that_the_template_has_no_place_for_are_counted():
    pipe = sp.from_iterable([{"messages": PLAIN, "tools": TOOLS}])
    with pytest.warns(sp.ShardpipeWarning, match="'tools'"):
        run(pipe.tokenize_chat(tokenizer_for(source_of("smollm2"))))


def test_text_beside_a_plain_text_is_counted_unless_the_user_chose(tmp_path):
    columns = {"text": ["a", "b", None], "title": ["T", "U", None], "url": ["u"] * 3, "n": [1] * 3}
    records = pa.table(columns).to_pylist()
    pq.write_table(pa.table(columns).slice(0, 2), path := tmp_path / "a.parquet")
    for pipe in arrow_pipe(columns, [1]), sp.from_iterable(records), sp.read_corpus(path):
        with pytest.warns(sp.ShardpipeWarning, match="'title'"):
            assert run(pipe.to_text())[1].notes == {"unused field 'title'": 2}
    for pipe in arrow_pipe(columns), sp.from_iterable(records):
        assert not run(pipe.to_text("text"))[1].notes
        assert not run(pipe.to_text(keep="title"))[1].notes


def test_parquet_gives_every_column_that_its_layout_uses(tmp_path):
    for number, (record, text, _) in enumerate(LAYOUTS):
        if "prompt" not in record or "messages" not in record:
            path = tmp_path / f"{number}.parquet"
            pq.write_table(pa.Table.from_pylist([record]), path)
            assert list(sp.read_corpus(path).to_text()) == [{"text": text}]


def test_a_named_column_of_messages_takes_the_tools_beside_it(tmp_path):
    record = {"turns": PLAIN, "system": "S", "tools": json.dumps(TOOLS)}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    (row,) = sp.read_corpus(tmp_path / "a.parquet", field="turns").to_text("turns")
    assert row["text"] == f"Tools: {record['tools']}\nSystem: S\nUser: Q\nAssistant: A\n"


@pytest.mark.parametrize("engine", ["threads", "processes", "loader"])
def test_a_run_warns_once_of_what_it_leaves_out(tmp_path, engine):
    record = {"instruction": "Q", "output": "A", "notes": "N"}
    for number in range(4):
        (tmp_path / f"{number}.jsonl").write_text(f"{json.dumps(record)}\n" * 5)
    pipe = sp.read_jsonl(tmp_path / "*.jsonl").to_text()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if engine == "loader":
            loader = sp.Loader(pipe)
            assert len(list(loader)) == 20
            report = loader.report
        else:
            report = pipe.write(sp.ParquetSink(tmp_path / "out"), engine=engine, workers=2)
    assert report.notes["unused field 'notes'"] == 20
    (warning,) = [x for x in caught if x.category is sp.ShardpipeWarning]
    assert "field 'notes'" in str(warning.message)
