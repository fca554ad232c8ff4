import itertools
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipe as sp
from support.lines_sink import LinesSink
from support.mixtures import NUMBERS, SPAN, documents, of_source, sources, tokens_of
from support.texts import GPT2, SMOL, ours


def running_totals(pipe, names):
    """The tokens of each source after each record."""
    rows = [(x["input_ids"][0] // SPAN, len(x["input_ids"])) for x in pipe]
    return np.cumsum([[size * (at == NUMBERS[x]) for x in names] for at, size in rows], axis=0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(0.01, 9), st.sampled_from([1, 5, 90])), min_size=2, max_size=4))
def test_each_share_of_tokens_holds_to_one_document_at_every_record(inputs):
    names, (weights, longest) = list(NUMBERS)[: len(inputs)], zip(*inputs, strict=True)
    pipes = {x: sp.from_iterable(documents(x, 150, n)) for x, n in zip(names, longest, strict=True)}
    totals = running_totals(sp.mix(pipes, weights, by="tokens", stop="first"), names)
    shares = np.array(weights) / sum(weights)
    assert np.abs(totals - shares * totals.sum(axis=1, keepdims=True)).max() <= max(longest)


def test_errors_do_not_add_up_over_many_short_phases():
    phases = {40 * n: {"web": 1 - n / 60, "code": n / 60 + 0.01} for n in range(50)}
    pipe = sp.mix(sources("web", "code"), sp.Schedule(phases), by="tokens", stop="first")
    totals = running_totals(pipe, ["web", "code"])
    web = [phases[min(x // 40, 49) * 40]["web"] / 1.01 for x in range(totals[-1].sum())]
    assert np.abs(totals[:, 0] - np.cumsum(web)[totals.sum(axis=1) - 1]).max() <= 12 + 5


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize(("by", "start"), [("rows", 120), ("tokens", 800.0)])
def test_a_schedule_counts_what_all_lanes_have_drawn(by, start, lanes):
    schedule = sp.Schedule({start: {"code": 1, "web": 0}, 0: {"web": 1, "code": 0}})
    pipe = sp.mix(sources("web", "code"), schedule, by=by).shard(lanes=lanes)
    records = list(sp.Loader(pipe, workers=0))
    web = [x for x in records if x["input_ids"][0] // SPAN == NUMBERS["web"]]
    if by == "rows":
        assert web == records[:120]
    else:
        assert 800 <= len(tokens_of(web)) < 800 + 12 * lanes
    assert len(records) - len(web) == 300


def test_a_phase_whose_sources_have_ended_gives_way_to_the_next():
    pipe = sp.mix(list(sources("web", "code").values()), sp.Schedule({0: [1, 0], 10**9: [0, 1]}))
    assert list(pipe) == documents("web", 300) + documents("code", 300)


def test_names_do_not_change_the_draws():
    pipes = sources("web", "code")
    named = sp.mix(pipes, {"code": 1, "web": 3}, seed=4)
    assert list(named) == list(sp.mix(list(pipes.values()), [3, 1], seed=4))
    assert "75.0% web, 25.0% code" in named.explain()


def test_a_source_without_weight_is_not_read_and_ends_nothing():
    pipes = {**sources("web"), "code": sp.from_iterable([0]).map(lambda n: 1 / n)}
    assert list(sp.mix(pipes, [1, 0], by="tokens", stop="first")) == documents("web", 300)


def as_table(records):
    return pa.table({"input_ids": [x["input_ids"] for x in records]})


@pytest.mark.parametrize(
    "form",
    [
        lambda pipe: pipe.map(lambda x: {"input_ids": torch.tensor(x["input_ids"])}),
        lambda pipe: pipe.map_batches(as_table),
        lambda pipe: pipe.padded_batch(1, pad_id=0),
        lambda pipe: pipe.padded_batch(4, pad_id=0).unbatch(),
    ],
)
def test_tokens_count_alike_in_any_form_and_padding_does_not(form):
    pipes = sources("web", "code", count=40)
    formed = {**pipes, "web": form(pipes["web"])}
    assert tokens_of(sp.mix(formed, by="tokens")) == tokens_of(sp.mix(pipes, by="tokens"))


@pytest.mark.parametrize(
    "stages",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.pack(7).batch(3),
        lambda pipe: pipe.map(dict).pack(5).map(dict),
        lambda pipe: pipe.pack(64).repeat(3).shard(lanes=3),
        lambda pipe: pipe.take(500),
    ],
)
def test_the_report_counts_what_was_delivered_over_all_resumes(stages):
    pipe = stages(sp.mix(sources("web", "code", count=90), [2, 1], by="tokens"))
    tokens, state = [], None
    for steps in (0, 1, 17, 30, None):
        with sp.Loader(pipe) as loader:
            if state:
                loader.load_state_dict(state)
            tokens += tokens_of(itertools.islice(loader, steps))
            state = loader.state_dict()
            for name, source in loader.report.sources.items():
                firsts = {x["input_ids"][0] for x in documents(name, 90)}
                rows = sum(token in firsts for token in tokens)
                assert source == sp.SourceReport(rows, len(of_source(name, tokens)), rows / 90)
            assert list(loader.report.sources) == ["web", "code"]


def test_passes_over_a_source_of_unknown_length_are_whole_ones(tmp_path):
    pipes = {"long": sp.from_iterable(range(70)), "short": sp.from_iterable(range(9)).filter(bool)}
    pipe = sp.mix({**pipes, "short": pipes["short"].repeat()}, stop="first")
    report = pipe.map(lambda n: {"n": n}).write(LinesSink(tmp_path / "out"))
    assert report.sources["long"] == sp.SourceReport(70, 0, 1.0)
    assert report.sources["short"].passes == (report.written - 71) // 8 > 4
    assert "source long: 70 rows, 1.00 passes" in str(report)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sp.mix(x, {"web": 1, "cod": 1}), r"named \['web', 'code'\], but .*'cod'"),
        (lambda x: sp.mix(x, {"web": 1}), "0 to leave it unread"),
        (lambda x: sp.mix(x, {0: [1, 1], 9: [1, 2]}), "sp.Schedule"),
        (lambda x: sp.mix(list(x.values()), {"web": 1, "code": 1}), "pipes by name"),
        (lambda x: sp.mix(x, {"web": 1, "code": float("nan")}), "0 or more"),
        (lambda x: sp.mix(x, {"web": 1, "code": None}), "0 or more"),
        (lambda x: sp.mix(x, sp.Schedule({0: [1, 1], 9: [0, 0]})), "above 0"),
        (lambda x: sp.mix(x, by="bytes"), "rows, tokens"),
        (lambda x: sp.mix({}), "needs pipes"),
        (lambda x: sp.mix({**x, "books": [1]}), "expected a pipe"),
        (lambda x: sp.Schedule({5: [1, 1]}), "first start is 0"),
        (lambda x: sp.Schedule({0: [1, 1], 0.5: [1, 2]}), "whole number"),
    ],
)
def test_slips_are_refused_with_the_fix(call, message):
    with pytest.raises(sp.UsageError, match=message):
        call(sources("web", "code", count=1))


def test_mixing_text_by_tokens_says_to_tokenize_first():
    pipes = {**sources("web"), "code": sp.from_iterable([{"text": "pass"}])}
    with pytest.raises(sp.SchemaError, match=r"of pipe 'code' has none. Put .tokenize\(\)"):
        list(sp.mix(pipes, by="tokens"))


@pytest.mark.parametrize("join", [lambda a, b: sp.mix([a, b]), sp.Pipe.concat])
def test_token_sets_of_two_tokenizers_are_warned_of(tmp_path, join):
    def stream(name, model):
        sink = sp.TokenSink(tmp_path / name, tokenizer := ours(model))
        sp.from_iterable([{"text": "one two three"}]).tokenize(tokenizer).write(sink)
        return sp.open(sink.path).windows(2).stream().repeat(2)

    first, alike, other = stream("a", GPT2), stream("b", GPT2), stream("c", SMOL)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        join(first, alike)
    with pytest.warns(sp.ShardpipeWarning, match="/c and .*/a differ in the tokenizer"):
        join(first, other)
    with pytest.raises(sp.UsageError, match=r"reader.stream\(\)"):
        join(sp.open(tmp_path / "a"), first)


@pytest.mark.parametrize("lanes", [None, 3])
@pytest.mark.parametrize("weights", [[4, 1], [1, 4]])
def test_a_finished_epoch_has_made_one_pass_over_each_source(lanes, weights):
    pipes = {name: sp.from_iterable(range(1, 40)).filter(bool) for name in ("web", "code")}
    loader = sp.Loader(sp.mix(pipes, weights).batch(4).shard(lanes=lanes))
    assert sum(map(len, loader)) == 78
    assert loader.report.sources == dict.fromkeys(pipes, sp.SourceReport(39, 0, 1.0))
