"""Ranks that run in step and meet in collectives, with a known late one."""

import json
import random
from contextlib import ExitStack, contextmanager

DEPTH, STEPS, LATE_US = 6, 5, 200
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"
GRADIENTS = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


class Rank:
    def __init__(self, number, seed, start_us):
        self.number, self.now, self.events = number, start_us, []
        self.noise = random.Random(f"{seed} {number}")

    def add(self, category, name, begin, end, stream=7, **args):
        row = {"pid": self.number, "tid": stream} if category == "kernel" else {"pid": 100 + self.number, "tid": 1}
        times = {"ts": round(begin, 3), "dur": round(end - begin, 3)}
        self.events.append({"ph": "X", "cat": category, "name": name, **row, **times, "args": args})

    def launch(self, name, begin, end, stream=7, **args):
        correlation = len(self.events) + 1
        self.add("cuda_runtime", "cudaLaunchKernel", self.now - 1, self.now - 0.5, correlation=correlation)
        self.add("kernel", name, begin, end, stream, correlation=correlation, **args)

    def run(self, name, us, extra_us=0):
        self.now += 2
        end = self.now + us * self.noise.uniform(0.95, 1.05) + extra_us
        self.launch(name, self.now, end)
        self.now = end

    def idle(self, frame, us):
        if us:
            self.add("python_function", frame, self.now, self.now + us)
            self.now += us

    @contextmanager
    def scope(self, name, category="python_function"):
        begin = self.now
        self.now += 0.1
        yield
        self.add(category, name, begin, self.now - 0.05)


def meet(ranks, name=ALL_REDUCE, us=10, *, states_group=False):
    """It starts on each rank when that gets there, and ends on all of them together."""
    end = max(rank.now for rank in ranks) + 2 + us
    stated = {"Process Group Ranks": str([rank.number for rank in ranks])} if states_group else {}
    for rank in ranks:
        rank.now += 2
        rank.launch(name, rank.now, end, **stated)
        rank.now = end


@contextmanager
def in_scope(ranks, name, category="python_function"):
    with ExitStack() as scopes:
        for rank in ranks:
            scopes.enter_context(rank.scope(name, category))
        yield


def world(
    size=3,
    replicas=1,
    *,
    late=lambda rank, step, place: 0,
    by="kernels",
    exchange=ALL_REDUCE,
    across=None,
    states_group=False,
    starts_us=(),
    steps=STEPS,
    seed=1,
):
    """Each rank's events: `replicas` groups of `size` ranks, one prefill and then decode steps.

    `late` gives microseconds, where the place is a layer, "embedding" or "head". `exchange` is a kernel's name, or a
    function of a group. After the head, the ranks of one place in each group meet in the kernel `across`.
    """
    count = size * replicas
    ranks = [Rank(number, seed, 1e6 + us) for number, us in enumerate(starts_us or [0] * count)]
    groups = [ranks[at : at + size] for at in range(0, count, size)]

    def work(name, step, place, meets=True):
        for rank in ranks:
            delay = late(rank.number, step, place)
            rank.idle("engine.py(7): collect_garbage", delay * (by == "idle"))
            rank.run(name, 100, delay * (by == "kernels"))
        for group in groups if meets else ():
            exchange(group) if callable(exchange) else meet(group, exchange, states_group=states_group)

    for step in range(steps):
        with in_scope(ranks, f"step[{'DECODE' if step else 'EXTEND'} bs=1]", "user_annotation"):
            with in_scope(ranks, "nn.Module: Model_0"):
                with in_scope(ranks, "nn.Module: Embedding_0"):
                    work("embedding", step, "embedding")
                for layer in range(DEPTH):
                    with in_scope(ranks, f"nn.Module: Block_{layer}"):
                        for rank in ranks:
                            rank.run("gemm", 50)
                        work("flash_attn", step, layer)
            work("gemm_lm_head", step, "head", meets=not across)
            for at in range(size) if across else ():
                meet(ranks[at::size], across, 30, states_group=states_group)
        for rank in ranks:
            rank.idle("engine.py(3): schedule", 300)
    return [rank.events for rank in ranks]


def slow(*numbers, us=LATE_US):
    """These ranks are late in every layer."""
    return lambda rank, step, place: us * (rank in numbers and isinstance(place, int))


def shifted(events, us):
    return [{**event, "ts": round(event["ts"] + us, 3)} for event in events]


def only_steps(events, first, end):
    starts = [event["ts"] for event in events if event["name"].startswith("step[")] + [float("inf")]
    return [event for event in events if starts[first] <= event["ts"] < starts[end]]


def merged(ranks):
    return [{**event, "pid": f"[TP{n:02}] {event['pid']}"} for n, own in enumerate(ranks) for event in own]


def write(folder, files, headers=None):
    for name, events in files.items():
        (folder / name).write_text(json.dumps({**(headers or {}).get(name, {}), "traceEvents": events}))


def write_ranks(folder, ranks, groups=None):
    """As torchtitan names them. `groups` go into pg_config, beside the group of all."""
    files, headers = {f"rank{n}.json": events for n, events in enumerate(ranks)}, {}
    for number, name in enumerate(files):
        headers[name] = {"distributedInfo": {"rank": number, "world_size": len(ranks)}}
        if groups is not None:
            own = [list(group) for group in (range(len(ranks)), *groups) if number in group]
            headers[name]["distributedInfo"]["pg_config"] = [{"ranks": group} for group in own]
    write(folder, files, headers)
    return folder
