"""Which stream a call belongs to, among tasks, threads, generators and forks."""

import asyncio
import contextlib
import contextvars
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convops
from convops import nn
from convops.testing.compare import assert_near


@pytest.fixture
def model():
    return torch.nn.Sequential(nn.StreamConv1d(2, 2, 3), nn.CausalConv1d(2, 4)).requires_grad_(False)


@pytest.fixture(params=["eager", "compiled"])
def call(request, model):
    torch.compiler.reset()
    return model if request.param == "eager" else torch.compile(model, backend="eager", dynamic=False)


@pytest.fixture
def signals():
    return torch.randn(2, 1, 2, 12)


def assert_whole(model, signals, outputs):
    for x, parts in zip(signals, outputs, strict=True):
        assert_near(torch.cat(list(parts), 2), model(x))


def test_calling_a_stream_holds_for_that_call_alone(model, call, signals):
    streams = [convops.stream(call) for _ in signals]
    outputs = [[], []]
    with ThreadPoolExecutor(2) as pool, convops.stream(model) as around:
        for chunks in signals.split(4, 3):
            outputs[0].append(streams[0](chunks[0]))
            outputs[1].append(pool.submit(streams[1], chunks[1]).result())
    assert not around.states
    assert_whole(model, signals, outputs)


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_tasks_that_await_inside_their_blocks_stay_apart(model, call, signals, in_a_thread):
    async def client(x):
        outputs = []
        with convops.stream(model):
            for chunk in x.split(4, 2):
                await asyncio.sleep(0)
                outputs.append(await asyncio.to_thread(call, chunk) if in_a_thread else call(chunk))
        return outputs

    async def serve():
        with convops.stream(model):  # which both tasks inherit
            return await asyncio.gather(*map(client, signals))

    assert_whole(model, signals, asyncio.run(serve()))


def test_a_task_that_outlives_its_block_is_refused(model, signals):
    with convops.stream(model):
        context = contextvars.copy_context()
    with pytest.raises(RuntimeError, match=r"stream of Sequential: .* block has ended; .* s\(chunk\)"):
        context.run(model, signals[0])


@pytest.mark.parametrize("form", ["call", "block"])
def test_a_stream_takes_one_chunk_at_a_time(model, signals, form):
    s, (first, second) = convops.stream(model), signals[0].split(6, 2)
    step, main = s if form == "call" else model, threading.get_ident()

    def meanwhile(*_):
        if threading.get_ident() == main:
            with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="one chunk at a time"):
                pool.submit(contextvars.copy_context().run, step, second).result()

    with s if form == "block" else contextlib.nullcontext():
        with model[1].register_forward_pre_hook(meanwhile):
            outputs = [step(first)]
        outputs.append(step(second))
    assert_whole(model, signals[:1], [outputs])


def in_a_block(model, call, x):
    with convops.stream(model):
        for chunk in x.split(4, 2):
            yield call(chunk)


def test_interleaved_generators_are_refused_and_those_that_call_their_streams_are_not(model, call, signals):
    a, b = (in_a_block(model, call, x) for x in signals)
    next(a), next(b)
    for ambiguous in (lambda: next(a), lambda: call(signals[0])):
        with pytest.raises(RuntimeError, match=r"stream of Sequential: a generator .* s\(chunk\)"):
            ambiguous()
    outputs = list(zip(*(map(convops.stream(model), x.split(4, 2)) for x in signals), strict=True))
    b.close()
    assert_whole(model, signals, zip(*outputs, strict=True))


def test_a_generator_that_loses_its_context_is_refused(model, signals):
    outputs = in_a_block(model, model, signals[0])
    contextvars.copy_context().run(next, outputs)
    with pytest.raises(RuntimeError, match="a generator has yielded"):
        contextvars.copy_context().run(next, outputs)


def test_generators_that_can_be_told_apart_stream(model, signals):
    @contextlib.contextmanager
    def session():
        with convops.stream(model):
            yield

    async def served(x):
        with convops.stream(model):
            for chunk in x.split(4, 2):
                yield await asyncio.to_thread(model, chunk)

    async def collected(x):
        return [output async for output in served(x)]

    with session(), session():
        managed = [model(chunk) for chunk in signals[0].split(4, 2)]
        lone = list(in_a_block(model, model, signals[1]))
    assert_whole(model, [*signals, signals[0]], [managed, lone, asyncio.run(collected(signals[0]))])


@pytest.mark.parametrize("fork", [lambda s: s.fork(), copy.copy, copy.deepcopy])
def test_a_fork_goes_its_own_way_on_the_same_model(model, signals, fork):
    signals[1, ..., :5] = signals[0, ..., :5]
    s = convops.stream(model.requires_grad_())
    head = s(signals[0, ..., :5])
    with fork(s):
        forked = model(signals[1, ..., 5:])
    assert_whole(model, signals, [[head, s(signals[0, ..., 5:])], [head, forked]])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_stream_that_is_copied_with_its_model_goes_on_with_the_copy(model, signals, duplicate):
    model.stream = convops.stream(model)
    head, twin = model.stream(signals[0, ..., :5]), duplicate(model)
    with twin.stream:
        assert_whole(model, signals[:1], [[head, twin(signals[0, ..., 5:])]])


@pytest.mark.parametrize("order", [("model", "stream"), ("stream", "model"), ("stream",)], ids="-".join)
def test_a_deep_copy_of_what_holds_a_stream_is_whole_in_any_order(model, signals, order):
    parts = {"model": model.requires_grad_(), "stream": convops.stream(model)}
    head, twins = parts["stream"](signals[0, ..., :5]), copy.deepcopy({name: parts[name] for name in order})
    with twins["stream"]:
        tail = twins.get("model", model)(signals[0, ..., 5:])
    assert_whole(model, signals[:1], [[head, tail]])
    tail.sum().backward()
    assert (model[0].weight.grad is None) == ("model" in order)


def test_explain_leaves_a_stream_that_it_calls_as_it_was(model, signals):
    s = convops.stream(model)
    head = s(signals[0, ..., :5])
    assert convops.explain(s, signals[0]).steps
    assert_whole(model, signals[:1], [[head, s(signals[0, ..., 5:])]])


@pytest.mark.parametrize("form", ["call", "block"])
def test_an_interrupted_call_is_undone_at_once(model, signals, form):
    def interrupt(*_):
        raise KeyboardInterrupt

    with convops.stream(model) as s:
        step = s if form == "call" else model
        head = step(signals[0, ..., :5])
        with model[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            step(signals[1])
        tail = step(signals[0, ..., 5:])
    assert_whole(model, signals[:1], [[head, tail]])
