import pickle
from types import SimpleNamespace

import datasets
import pytest
import torch
from accelerate import PartialState
from transformers import PreTrainedTokenizerFast
from trl.trainer.dpo_trainer import DataCollatorForPreference, DPOTrainer

import shardpipe as sp
from support.chat_templates import TOOLS, assistant, call, source_of, user
from support.skipping import needs_member_order
from support.texts import GPT2, SMOL, ours, run, some_texts

TEXTS = [text.replace("<|endoftext|>", "") for text in some_texts(30)]
TRIPLES = list(zip(TEXTS[::3], TEXTS[1::3], TEXTS[2::3], strict=True))


def pair(prompt, chosen, rejected, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def whole_chats(prompt, chosen, rejected):
    earlier = [user("Hi"), assistant("Hello"), user(prompt)]
    return {"chosen": [*earlier, assistant(chosen)], "rejected": [*earlier, assistant(rejected)]}


LAYOUTS = {
    "texts": [pair(p, f" {c}", f" {r}") for p, c, r in TRIPLES],
    "a token spans the prompt's end": [pair("The sky is bl", "ue.", "ack.<|endoftext|>")],
    "texts with the prompt inside": [
        {"chosen": f"{p} Yes {c}", "rejected": f"{p} No {r}"} for p, c, r in TRIPLES
    ],
    "chats": [pair([user(p)], [assistant(c)], [assistant(r)]) for p, c, r in TRIPLES],
    "chats with the prompt inside": [whole_chats(*triple) for triple in TRIPLES],
}


def by_trl(records, tokenizer):
    PartialState(cpu=True)
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    dataset = datasets.Dataset.from_list(records)
    trainer = SimpleNamespace(_tokenizer=tokenizer)
    rows = DPOTrainer._prepare_dataset(trainer, dataset, tokenizer, settings, "train")
    return rows.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]).to_list()


@pytest.fixture(scope="module", autouse=True)
def forget_the_process_state():
    yield
    PartialState._reset_state()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_and_batches_are_those_of_trl(layout):
    name = SMOL if "chats" in layout else GPT2
    records = LAYOUTS[layout]
    expected = by_trl(records, PreTrainedTokenizerFast.from_pretrained(name, **EOS[name]))
    pipe = pickle.loads(pickle.dumps(sp.from_iterable(records).tokenize_pairs(ours(name))))
    assert run(pipe)[0] == expected
    collate = DataCollatorForPreference(7, pad_to_multiple_of=8)
    batches = list(pipe.padded_batch(4, 7, multiple_of=8))
    wanted = [collate(expected[at : at + 4]) for at in range(0, len(expected), 4)]
    torch.testing.assert_close(batches, wanted, rtol=0, atol=0)


EOS = {GPT2: {"eos_token": "<|endoftext|>"}, SMOL: {}}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gemma4_v10"])
@needs_member_order
def test_tools_and_prompts_that_open_a_thought_give_the_ids_of_trl(template):
    theirs = PreTrainedTokenizerFast.from_pretrained(SMOL, chat_template=source_of(template))
    calling = assistant("", tool_calls=[call("tide", port="Oban")])
    records = [pair([user("Tide?")], [calling], [assistant("No idea.")], tools=TOOLS[:1])]
    assert run(sp.from_iterable(records).tokenize_pairs(theirs))[0] == by_trl(records, theirs)


def test_other_layouts_give_the_same_pair():
    system = {"role": "system", "content": "S"}
    asked, good, bad = [system, user("Q")], assistant("Good"), assistant("Bad")
    sharegpt = [{"from": "gpt", "value": text} for text in ("Good", "Bad")]
    records = [
        pair(asked, [good], [bad]),
        pair("Q", [*asked, good], [*asked, bad], prompt_id="7"),
        pair(asked, [*asked, good], [*asked, bad]),
        pair(asked, "Good", "Bad"),
        {"input": {"messages": asked}, "preferred_output": [good], "non_preferred_output": [bad]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            **dict(zip(("chosen", "rejected"), sharegpt, strict=True)),
            "system": "S",
        },
        {"system": "S", "question": "Q", "chosen": "Good", "rejected": "Bad"},
    ]
    rows, report = run(sp.from_iterable(records).tokenize_pairs(ours(SMOL), chat_template=True))
    assert (rows, report.notes) == ([rows[0]] * len(records), {})
    assert ours(SMOL).decode(rows[0]["chosen_ids"]) == "Good<|im_end|>\n"


def test_a_pair_is_kept_or_dropped_whole():
    records = [
        pair("Q", " A", None),
        pair("Q", " A", ""),
        pair("Q", " A", " A"),
        pair("Q", " A", "\ud800"),
        pair([user("Q")], [assistant("A")], [assistant("<|im_end|>")]),
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Other"), assistant("B")]},
        pair("Q", " A", " B", id=7),
    ]
    rows, report = run(sp.from_iterable(records).tokenize_pairs(ours(SMOL)))
    assert len(rows) == 1
    reasons = {"not_a_pair": 2, "empty": 1, "same_answers": 1, "bad_text": 1, "special_token": 1}
    assert report.rejected == reasons


def test_the_limit_cuts_answers_as_trl_does_and_drops_a_pair_that_it_leaves_alike():
    long = " word" * 20
    records = [pair("Q", long, " No"), pair(long, " A", " B"), pair("Q", f"{long} A", f"{long} B")]
    pipe = sp.from_iterable(records).tokenize_pairs(ours(GPT2), 10)
    with pytest.warns(sp.ShardpipeWarning, match="cut 12 of 24 tokens"):
        _, report = run(pipe)
        (batch,) = pipe.padded_batch(1, 0)
    assert (report.rejected, report.notes) == ({"no_target": 2}, {"truncated": 1})
    uncut, _ = run(sp.from_iterable(records[:1]).tokenize_pairs(ours(GPT2)))
    torch.testing.assert_close(batch, DataCollatorForPreference(0, max_length=10)(uncut))


def test_pairs_are_stored_bucketed_and_batched_with_labels_and_other_fields(tmp_path):
    records = [pair("Q", " a" * (n % 4 + 1), " b", id=n) for n in range(8)]
    sp.from_iterable(records).tokenize_pairs(ours(GPT2), keep="id").write(
        sp.ParquetSink(tmp_path / "out")
    )
    batches = list(sp.open(tmp_path / "out").stream().bucket(2).padded_batch(2, 0, labels=True))
    assert sorted(sorted(x["id"].tolist()) for x in batches) == [[n, n + 4] for n in range(4)]
    for batch in batches:
        chosen, rejected = (ours(GPT2).decode(x[x != -100]) for x in batch["labels"][::2])
        answer = records[batch["id"][0]]["chosen"]
        assert (chosen, rejected) == (f"{answer}<|endoftext|>", " b<|endoftext|>")


def test_a_system_prompt_that_plain_texts_have_no_place_for_is_counted():
    pipe = sp.from_iterable([pair("Q", " A", " B", system="S")]).tokenize_pairs(ours(GPT2))
    with pytest.warns(sp.ShardpipeWarning, match="field 'system'"):
        run(pipe)
