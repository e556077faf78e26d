"""Faults that profilers leave in sound JSON, as edits of a recording from support.nested."""

from support.nested import Recording


def end_of(event):
    return event["ts"] + event["dur"]


def kernels(recording, name=None):
    return [event for event in recording.events if event["cat"] == "kernel" and name in (None, event["name"])]


def launches(recording, of=None):
    ids = of and {kernel["args"]["correlation"] for kernel in of}
    calls = (event for event in recording.events if event["cat"] == "cuda_runtime")
    return [call for call in calls if not of or call["args"]["correlation"] in ids]


def scope(recording, name):
    return next(event for event in recording.events if event["name"].endswith(name))


def without(recording, lost):
    gone = set(map(id, lost))
    return Recording([event for event in recording.events if id(event) not in gone], recording.truth)


def later(recording, us, new_ids=0):
    events = [{**event, "ts": event["ts"] + us, "args": dict(event["args"])} for event in recording.events]
    for event in (event for event in events if "correlation" in event["args"]):
        event["args"]["correlation"] += new_ids
    return Recording(events, [(pid, n, start + 1000 * us, end + 1000 * us) for pid, n, start, end in recording.truth])


def appended(*recordings):
    return Recording(
        [e for each in recordings for e in each.events], sorted(t for each in recordings for t in each.truth)
    )


def as_replay(recording):
    """The same kernels from one graph launch, with no scopes."""
    first = launches(recording)[0]
    events = [{**first, "name": "cudaGraphLaunch"}, *({**k, "args": first["args"]} for k in kernels(recording))]
    return Recording([{**event, "args": dict(event["args"])} for event in events], recording.truth)


def doubted(result):
    """The pass and number of each guide that carries a doubt."""
    return [(row["pass_index"], row["layer_id"]) for row in result.report["layers"] if row["doubt"]]
