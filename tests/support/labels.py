"""Label a synthetic trace, and hold the result beside its truth."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

from support.product import Done, events_of, label, report_of
from synthetic import judge, span_ns


@dataclass
class Labelled:
    trace: object  # from synthetic or support.nested
    source: Path
    output: Path
    done: Done

    @cached_property
    def events(self):
        self.done.succeeded()
        return events_of(self.output)

    @cached_property
    def report(self):
        self.done.succeeded()
        return report_of(self.output)

    @cached_property
    def guides(self):
        return sorted((event for event in self.events if event.get("cat") == "layer_guide"), key=span_ns)

    @property
    def spans(self):
        """In the form of a recording's truth."""
        return sorted((guide["pid"], int(guide["name"][1:]), *span_ns(guide)) for guide in self.guides)

    @property
    def rows(self):
        """Each row's pid, name and passes, which are lists of layer numbers."""
        passes = defaultdict(lambda: defaultdict(list))
        for guide in self.guides:
            passes[guide["pid"], guide["tid"]][guide["args"]["pass_index"]].append(guide["args"]["layer_id"])
        names = row_metadata(self.events, "thread_name")
        return {(row[0], names[row]): list(own.values()) for row, own in passes.items()}

    @property
    def stacks(self):
        return [(stack["stack"], stack["depth"], stack["passes"]) for stack in self.report["stacks"]]

    @property
    def methods(self):
        return [found["method"] for found in self.report["labelled_passes"]]

    @property
    def refusal(self):
        assert self.done.code == 3, self.done.stdout + self.done.stderr
        assert list(self.output.parent.iterdir()) == [self.source]
        return self.done.stderr

    def is_exact(self):
        assert self.spans == self.trace.truth
        return self

    def has_no_wrong_guide(self):
        """A refusal will do."""
        assert self.done.code in (0, 3), self.done.stderr
        if self.done.code == 0:
            assert [span for span in self.spans if span not in self.trace.truth] == []
        return self

    def is_right(self, *directions, share=1.0):
        """For the generator's traces: every undamaged pass is labelled, and nothing wrongly."""
        verdict = judge(self.trace, self.events, directions or ("forward",))
        assert (verdict.faults, verdict.unlabelled) == ([], [])
        assert verdict.share >= share
        return self


def labelled(folder, trace, *flags, name="trace.json"):
    """Each call works in a new folder inside the given one."""
    source = trace.write(Path(mkdtemp(dir=folder), name))
    output = source.with_name("view.json")
    return Labelled(trace, source, output, label(source, "--output", output, *flags))


def row_metadata(events, kind):
    """thread_name or thread_sort_index, by (pid, tid)."""
    records = (event for event in events if event["ph"] == "M" and event["name"] == kind)
    return {(record["pid"], record["tid"]): next(iter(record["args"].values())) for record in records}
