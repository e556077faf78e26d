"""The one answer of a run: the topics of others, then each group of passes, then what was labelled and how surely."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.analysis.parts import INFERRED
from layertrack.evidence.steps.timeline import DRAFT, STAGES
from layertrack.kernel_names import short_names
from layertrack.report import sentences
from layertrack.report.blocks import Answer, Block, Caveat, Heading, Look, Sentence, Topic
from layertrack.report.caveats import caveats_of
from layertrack.report.label_sentences import labels_topic, view_topic
from layertrack.report.result import Result
from layertrack.report.typical import METHOD, PARTS_SOURCES, kernel_blocks, kernel_rows
from layertrack.report.words import capitalised, counted, lasting, more, percent

_GROUPS_TOLD, _GROUPS_KEPT = 3, 48  # in the summary and the Markdown; for the page and the viewer
_KINDS_IN_BRIEF, _TABLES_TOLD, _TABLES_KEPT = 3, 2, 6
_FINDINGS = 3
_LOW_COVERAGE = 0.5  # below this the layers are not where the time goes
_SLIGHT = 0.02  # of a step: a fault that costs less is not worth a look before the largest kernel
_CAPTION = "A drawing of the typical layer, made from the trace's figures. It is not a screenshot."


def answer_for(result: Result, topics: Sequence[Topic], *, times: bool = True) -> Answer:
    """Without `times`, as beside a comparison, only the page shows the run's own layers."""
    figures, added = result.figures, defaultdict(list)
    for topic in topics:
        added[topic.group].append(topic)
    told, titles = _told_groups(figures) if times else [], sentences.group_titles(figures)
    groups = [
        _group_topic(figures, number, titles[number], added[number])._replace(is_minor=number not in told)
        for number in sorted({*range(min(len(titles), _GROUPS_KEPT)), *told})
    ]
    coverage = _coverage_topic(figures)._replace(is_minor=not times)
    labels = labels_topic(result)._replace(caveats=caveats_of(result))
    own = [*groups, _untold_topic(figures, told), coverage, labels, view_topic(result)]
    gpus = ", ".join(islice(dict.fromkeys(facts.gpu.name[:60] for facts in result.gpus if facts.gpu.name), 3))
    return Answer(result.trace.path.name + f" ({gpus})" * bool(gpus), [*added[None], *own], result.notes)


def _told_groups(figures: Figures) -> list[int]:
    """The longest of each phase and direction first, so that many sizes of one do not crowd out another."""
    firsts: dict[tuple[str, str], int] = {}
    for number, group in enumerate(figures.groups):
        firsts.setdefault((group.first.phase, group.first.direction), number)
    return list(dict.fromkeys([*firsts.values(), *range(len(figures.groups))]))[:_GROUPS_TOLD]


def _untold_topic(figures: Figures, told: list[int]) -> Topic:
    rest = [group for number, group in enumerate(figures.groups) if number not in told]
    if not (told and rest):
        return Topic("")
    share = sum(group.total_ns for group in rest) / (sum(group.total_ns for group in figures.groups) or 1)
    passes = counted(sum(len(group.passes) for group in rest), "other pass")
    said = f"Not shown: {passes} in {counted(len(rest), 'group')}, with {percent(share)} of the layers' time."
    blocks = [Sentence(f"{said} --html and --csv have them.")]
    if stalled := [group for group in rest if group.stalls]:
        worst = max(stalled, key=lambda group: max(stall.idle_ns for stall in group.stalls))
        title = capitalised(sentences.group_title(worst, figures))
        blocks.append(Sentence(f"{title}. {next(sentences.stall_sentences(worst)).text}", style="item"))
    return Topic("", brief=blocks)


def _coverage_topic(figures: Figures) -> Topic:
    least = sorted(figures.coverage, key=lambda one: one.share)[:2]
    if not least:
        return Topic("")
    said = [Sentence(sentences.coverage_sentence(coverage, figures)) for coverage in least]
    largest = partial(sentences.largest_work, "Largest outside the guides")
    full = [block for one, own in zip(said, least, strict=True) for block in (one, *largest(own.outside, 8))]
    topic = Topic("The whole capture", full=full)
    for work in least[0].outside[:1]:
        share, names = work.own_ns / (least[0].busy_ns or 1), short_names([work.name])
        text = f"{names[work.name]} is the largest work outside the guides, with {percent(share)} of all GPU time."
        topic = topic._replace(looks=[Look(_SLIGHT * share, Sentence(text, names))])
    if least[0].share < _LOW_COVERAGE:
        caveat = Caveat("low coverage", f"the guides cover only {sentences.covered(least[0], figures)}.")
        topic = topic._replace(caveats=[caveat])
    elif any(group.step for group in figures.groups if group.first.pid == least[0].pid):
        return topic  # the group says what lies outside its layers
    return topic._replace(brief=[one._replace(style="plain") for one in largest(least[0].outside, 3)])


def draft_topic(result: Result) -> Topic:
    """For a run that was not given the draft model's depth."""
    stacks = {*(row.passes[0].stack for row in result.figures.rows), *(entry.stack for entry in result.left_out)}
    shares = [
        stage.own_ns / (like.total_ns or 1)
        for like in result.figures.steps
        for stage in like.stages
        if stage.name == STAGES[DRAFT] and stage.own_ns
    ]
    if not shares or any(STAGES[DRAFT] in stack for stack in stacks):
        return Topic("")
    advice = "Pass --draft-config or --draft-layers to label the draft model's layers."
    return Topic("", [Sentence(f"Drafting takes {percent(shares[0])} of a step. {advice}")])


def _group_topic(figures: Figures, number: int, title: str, added: list[Topic]) -> Topic:
    """`added` are other topics about this group and its kinds."""
    group = figures.groups[number]
    whole, kinds = [topic for topic in added if not topic.kind], group.kinds_by_time()
    outside = group.step.outside if group.step else []
    outliers = [sentences.outlier_sentence(outlier, group) for outlier in group.outliers[:_FINDINGS]]
    waits = list(map(sentences.recurring_sentence, group.recurring[:_FINDINGS]))
    stalls, verdict = [*waits, *islice(sentences.stall_sentences(group), _FINDINGS)], sentences.verdict(group)
    details = [list(_kind_blocks(kind, group, added)) for kind in kinds[:_TABLES_KEPT]]
    drawn = next((kind for kind in kinds if kind.typical.positions), None)
    has_stall = bool(waits) or not all(stall.is_warm_up for stall in group.stalls)
    brief = [
        Sentence(sentences.budget_sentence(group)),
        *outliers[:1],
        *stalls[:1] * has_stall,
        *(_kind_line(kind) for kind in kinds[:_KINDS_IN_BRIEF]),
        *(Sentence(text, style="item") for text in more(len(kinds) - _KINDS_IN_BRIEF, "kinds")),
        *(block for topic in whole for block in topic.brief),
        *[verdict] * (not outliers),
        *stalls[:1] * (not has_stall),
        *sentences.largest_work("Largest outside the layers", outside, 3),
        *outliers[1:],
    ]
    full = [
        Sentence(sentences.budget_sentence(group)),
        *sentences.largest_work("Largest outside the layers", outside, 5),
        *(verdict, *outliers, *stalls),
        *(_kind_line(kind) for kind in kinds[:_TABLES_KEPT] if len(kinds) > _TABLES_TOLD),
        *(Sentence(text, style="item") for text in more(len(kinds) - _TABLES_KEPT, "kinds")),
        *(block for topic in whole for block in topic.full or topic.brief),
        *(block for blocks in details[:_TABLES_TOLD] for block in blocks),
    ]
    return Topic(
        title if title.startswith(group.first.stack) else capitalised(title),  # a stack's name keeps its case
        lead=[sentence for topic in added for sentence in topic.lead],
        brief=brief,
        full=full,
        method=[Sentence(METHOD, style="aside"), *(block for topic in added for block in topic.method)] * bool(drawn),
        drawn=list(_drawing(drawn, title, added)) if drawn else (),
        caveats=[caveat for topic in added for caveat in topic.caveats],
        looks=list(_looks(group, figures, [look for topic in added for look in topic.looks])),
        group=number,
        rest=[block for blocks in details[_TABLES_TOLD:] for block in blocks],
    )


def _kind_line(kind: Kind) -> Sentence:
    times = sentences.layer_sentence(kind.typical) if kind.typical.positions else lasting(kind.median_wall_ns)
    inferred = " (parts inferred)" * (kind.typical.parts_source == INFERRED)
    return Sentence(f"{sentences.kind_title(kind)}: {times}{inferred}.", style="item")


def _added_to(kind: Kind, added: list[Topic]) -> list[Block]:
    return [block for topic in added if topic.kind == kind.letter for block in topic.full or topic.brief]


def _kind_blocks(kind: Kind, group: Group, added: list[Topic]) -> Iterator[Block]:
    typical = kind.typical
    if not typical.positions:
        yield _kind_line(kind)
        return
    yield Heading(f"{sentences.kind_title(kind)}: {sentences.layer_sentence(typical)}")
    yield from _added_to(kind, added)
    yield from kernel_blocks(kernel_rows(typical), typical.idle_ns / 1000)
    names, notes = short_names(typical.make_up.names), [PARTS_SOURCES[typical.parts_source]]
    telling = {name: names[name] for name in group.telling_kernels(kind)[:1]}
    notes += [f"Unlike other kinds, it runs {short}." for short in telling.values()]
    if typical.samples < 0.9 * typical.guides:
        notes.append(f"Only {typical.samples:,} of {typical.guides:,} guides run just these kernels.")
    yield Sentence(" ".join(notes), telling, "aside")


def _drawing(kind: Kind, title: str, added: list[Topic]) -> Iterator[Block]:
    typical = kind.typical
    yield Heading(f"{capitalised(title)}. {sentences.kind_title(kind)}: {sentences.layer_sentence(typical)}")
    picture, *kernels = kernel_blocks(kernel_rows(typical), typical.idle_ns / 1000, in_short=True)
    yield from (picture, *_added_to(kind, added), *kernels)
    yield Sentence(f"{_CAPTION} {PARTS_SOURCES[typical.parts_source]} {METHOD}", style="aside")


def _looks(group: Group, figures: Figures, added: list[Look]) -> Iterator[Look]:
    """Each counts by its share of all the steps. Among several groups, a look says whose it is."""
    steps = [like for like in figures.steps if like.ledger.pid == group.first.pid]
    capture_ns = max(sum(len(like.steps) * like.total_ns for like in steps), group.total_ns, 1)
    worth = len(group.passes) / capture_ns  # of a nanosecond in each pass
    whose = ", ".join(sentences.group_words(group, figures)) * (len(figures.groups) > 1)
    held_ns = len(group.steps.steps) * group.steps.total_ns if group.step and group.steps else group.total_ns
    yield from (Look(share * held_ns / capture_ns, said) for share, said in added)
    for share, said in [*_faults(group, worth), *(() if added else _largest_kernel(group, worth))]:
        yield Look(share, said._replace(text=f"({whose}) {said.text}") if whose else said)


def _faults(group: Group, worth: float) -> Iterator[Look]:
    for outlier in group.outliers[:1]:
        yield Look(worth * outlier.excess_ns, sentences.outlier_sentence(outlier, group))
    for wait in group.recurring[:1]:
        yield Look(worth * (wait.idle_ns - wait.usual_ns), sentences.recurring_sentence(wait))
    if stalls := [stall for stall in group.stalls if not stall.is_warm_up]:
        worst = max(stalls, key=lambda stall: stall.idle_ns)
        said = Sentence(sentences.stall_clause(worst), {}, "item", worst.row.layer_id, worst.row.guide.source.index)
        yield Look(worth * (worst.idle_ns - worst.usual_ns) / len(group.passes), said)


def _largest_kernel(group: Group, worth: float) -> Iterator[Look]:
    times_ns = Counter[str]()
    for kind in group.kinds:
        for position in kind.typical.positions:
            times_ns[position.name] += position.own_ns * len(kind.layers)
    for name, time_ns in times_ns.most_common(1):
        short, share = short_names(times_ns)[name], percent(time_ns / (times_ns.total() or 1))
        said = Sentence(f"{short} is the layers' largest kernel, with {share} of their GPU time.", {name: short})
        yield Look(_SLIGHT * worth * time_ns, said)
