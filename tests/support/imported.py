"""What Perfetto must show of a trace's events, and what it does show, in a form that can be compared."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple

from support.perfetto import Perfetto

GPU_WORK = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
BESIDE_WORK = {"gpu_user_annotation", "cuda_sync"}
FLOW_OWNERS = GPU_WORK | {"cuda_sync"}
GUIDES = {"layer_guide"}
LAUNCH_FLOWS = {"ac2g", "async_cpu_to_gpu", "async"}

SLICES = """
SELECT s.id, s.category, s.name, s.ts, s.dur, s.depth, t.name AS row_name, t.tid, t.upid,
       EXTRACT_ARG(s.arg_set_id, 'args.correlation') AS correlation
FROM slice s LEFT JOIN thread_track tt ON tt.id = s.track_id LEFT JOIN thread t USING (utid)
WHERE s.category IS NOT 'python_function' OR s.id IN (SELECT slice_out FROM flow UNION SELECT slice_in FROM flow)
"""
FLOWS = "SELECT slice_out, slice_in, EXTRACT_ARG(arg_set_id, 'cat') AS category FROM flow"


class Slice(NamedTuple):
    category: str
    name: str
    start_ns: int
    duration_ns: int


class Host(NamedTuple):
    """The host's end of a flow. Only for a launch does the flow's id say which call that is."""

    correlation: int | None


def as_imported_ns(microseconds):
    """Perfetto reads a time as a double, and scales it exactly only if that is a whole number."""
    if isinstance(microseconds, int):
        return microseconds * 1000
    double = float(microseconds)
    return int(double) * 1000 if double.is_integer() else int(Decimal(double * 1000).to_integral_value(ROUND_HALF_UP))


def slice_of(event):
    return Slice(event["cat"], event["name"], as_imported_ns(event["ts"]), as_imported_ns(event["dur"]))


def recorded_slices(events, categories):
    return Counter(slice_of(event) for event in events if event.get("ph") == "X" and event.get("cat") in categories)


def recorded_flows(events):
    """The two ends of each flow that touches a GPU event, unordered: Perfetto points an arrow at the later slice."""
    rows, starting = defaultdict(list), defaultdict(list)
    for event in events:
        if event.get("ph") == "X" and event.get("cat") in FLOW_OWNERS:
            rows[event["pid"], event["tid"]].append(event)
            starting[event["pid"], event["tid"], event["ts"]].append(event)

    def owner(point):
        row, time = (point["pid"], point["tid"]), point["ts"]
        if row not in rows:
            return Host(point["id"] if point["cat"] in LAUNCH_FLOWS else None)
        candidates = starting[(*row, time)] or [e for e in rows[row] if e["ts"] <= time <= e["ts"] + e["dur"]]
        own = [event for event in candidates if event["args"].get("correlation") == point["id"]]
        work = [event for event in candidates if event["cat"] in GPU_WORK]
        return slice_of((own or work or candidates)[-1]) if candidates else None

    flows, starts = Counter(), {}
    for point in sorted((e for e in events if e.get("ph") in ("s", "f")), key=lambda e: (e["ts"], e["ph"] == "f")):
        key = point["cat"], point["name"], point["id"]
        if point["ph"] == "s":
            starts[key] = point
        elif key in starts:  # a graph launch has one start and many ends
            ends = owner(starts[key]), owner(point)
            if any(isinstance(end, Slice) for end in ends):
                flows[frozenset(ends)] += 1
    return flows


@dataclass
class Imported:
    rows: dict  # slice id: a row of SLICES
    links: list  # the rows of FLOWS
    errors: Counter

    @classmethod
    def load(cls, path):
        with Perfetto(path) as perfetto:
            rows = {row["id"]: row for row in perfetto.query(SLICES)}
            return cls(rows, perfetto.query(FLOWS), Counter(perfetto.import_errors()))

    def of(self, categories):
        return [row for row in self.rows.values() if row["category"] in categories]

    def slices(self, categories):
        return Counter(map(self._slice, self.of(categories)))

    def flows(self):
        def end(link, side):
            row = self.rows[link[side]]
            if row["category"] in FLOW_OWNERS:
                return self._slice(row)
            return Host(row["correlation"] if link["category"] in LAUNCH_FLOWS else None)

        pairs = ((end(link, "slice_out"), end(link, "slice_in")) for link in self.links)
        return Counter(frozenset(ends) for ends in pairs if any(isinstance(each, Slice) for each in ends))

    @staticmethod
    def _slice(row):
        return Slice(row["category"], row["name"], row["ts"], row["dur"])
