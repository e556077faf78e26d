"""The one answer of a run: the topics of others, then each group of passes, then what was labelled and how surely."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from layertrack.analysis.figures import Figures, Group, Kind
from layertrack.evidence.steps.timeline import DRAFT, STAGES
from layertrack.kernel_names import short_names
from layertrack.report import sentences
from layertrack.report.blocks import Answer, Block, Caveat, Heading, Look, Sentence, Topic
from layertrack.report.caveats import caveats_of
from layertrack.report.label_sentences import labels_topic, view_topic
from layertrack.report.result import Result
from layertrack.report.typical import METHOD, PARTS_SOURCES, kernel_blocks, kernel_rows
from layertrack.report.words import capitalised, counted, lasting, more, percent, varied

_GROUPS_TOLD, _GROUPS_KEPT = 3, 48  # in the summary and the Markdown; for the page and the viewer
_KINDS_IN_BRIEF, _KINDS_IN_FULL = 3, 6
# The rows of each kernel table. An agent pays for each line of --breakdown, so later groups and kinds get fewer.
_FIRST_GROUPS_ROWS, _LATER_GROUPS_ROWS, _PAGES_ROWS = (36, 24), (16,), (48,) * _KINDS_IN_FULL
_COLUMNS_TOLD, _COLUMNS_DRAWN = 7, 4
_FINDINGS = 3
_LOW_COVERAGE = 0.5  # below this the layers are not where the time goes
_SLIGHT = 0.02  # of a step: a fault that costs less is not worth a look before the largest kernel
_LARGE_STALL = 0.1  # of a pass: it is told even of a group that is not shown
_CAPTION = "A drawing of the typical layer, made from the trace's figures. It is not a screenshot."


def answer_for(result: Result, topics: Sequence[Topic], *, times: bool = True) -> Answer:
    """Without `times`, as beside a comparison, only the page shows the run's own layers."""
    figures, added = result.figures, defaultdict(list)
    for topic in topics:
        added[topic.group].append(topic)
    told = varied([(group.first.phase, group.first.direction) for group in figures.groups], _GROUPS_TOLD * times)
    titles = sentences.group_titles(figures)
    groups = [
        _group_topic(figures, number, titles[number], added[number])._replace(is_minor=number not in told)
        for number in sorted({*range(min(len(titles), _GROUPS_KEPT)), *told})
    ]
    coverage = _coverage_topic(figures)._replace(is_minor=not times)
    labels = labels_topic(result)._replace(caveats=caveats_of(result))
    own = [*groups, _untold_topic(figures, told), coverage, labels, view_topic(result)]
    gpus = ", ".join(islice(dict.fromkeys(facts.gpu.name[:60] for facts in result.gpus if facts.gpu.name), 3))
    return Answer(result.trace.path.name + f" ({gpus})" * bool(gpus), [*added[None], *own], result.notes)


def _untold_topic(figures: Figures, told: list[int]) -> Topic:
    rest = [group for number, group in enumerate(figures.groups) if number not in told]
    if not (told and rest):
        return Topic("")
    share = sum(group.total_ns for group in rest) / (sum(group.total_ns for group in figures.groups) or 1)
    passes = counted(sum(len(group.passes) for group in rest), "other pass")
    said = f"Not shown: {passes} in {counted(len(rest), 'group')}, with {percent(share)} of the layers' time."
    blocks = [Sentence(f"{said} --html and --csv have them.")]
    worst_ns = [max((stall.idle_ns - stall.usual_ns for stall in group.stalls), default=0) for group in rest]
    if max(worst_ns) > _LARGE_STALL * (worst := rest[worst_ns.index(max(worst_ns))]).layers_ns:
        title = capitalised(sentences.group_title(worst, figures))
        blocks.append(Sentence(f"{title}. {next(sentences.stall_sentences(worst)).text}", style="item"))
    return Topic("", brief=blocks)


def _coverage_topic(figures: Figures) -> Topic:
    """Of the GPU that the guides cover least."""
    if not figures.coverage:
        return Topic("")
    least, looks = min(figures.coverage, key=lambda one: one.share), []
    for work in least.outside[:1]:
        share, names = work.own_ns / (least.busy_ns or 1), short_names([work.name])
        text = f"{names[work.name]} is the largest work outside the labelled layers: {percent(share)} of all GPU time."
        looks.append(Look(_SLIGHT * share, Sentence(text, names)))
    is_low, covered = least.share < _LOW_COVERAGE, Sentence(sentences.coverage_sentence(least, figures))
    # Otherwise a group has said what a step runs outside its layers.
    is_news = is_low or not any(group.step for group in figures.groups if group.first.pid == least.pid)
    opening = "Largest in the capture outside the labelled layers"
    few, many = (sentences.largest_work(opening, least.outside, least.busy_ns, most) for most in (3, 8))
    return Topic(
        "The whole capture",
        brief=[one._replace(style="plain") for one in few if is_news],
        full=[covered, *many * is_news],
        page=[covered, *many],
        caveats=[Caveat("low coverage", f"the labelled layers cover only {sentences.covered(least, figures)}.")]
        * is_low,
        looks=looks,
    )


def draft_topic(result: Result) -> Topic:
    """For a run that was not given the draft model's depth."""
    stacks = {*(row.passes[0].stack for row in result.figures.rows), *(entry.stack for entry in result.left_out)}
    costs = [
        lasting(stage.own_ns) if like.is_partial else f"{percent(stage.own_ns / (like.total_ns or 1))} of a step"
        for like in result.figures.steps
        for stage in like.stages
        if stage.name == STAGES[DRAFT] and stage.own_ns
    ]
    if not costs or any(STAGES[DRAFT] in stack for stack in stacks):
        return Topic("")
    advice = "Pass --draft-config or --draft-layers to label the draft model's layers."
    return Topic("", [Sentence(f"Drafting takes {costs[0]}. {advice}")])


def _group_topic(figures: Figures, number: int, title: str, added: list[Topic]) -> Topic:
    """`added` are other topics about this group and its kinds."""
    group = figures.groups[number]
    whole, kinds = [topic for topic in added if not topic.kind], group.kinds_by_time()
    budget, verdict = Sentence(sentences.budget_sentence(group)), sentences.verdict(group)
    outliers = [sentences.outlier_sentence(outlier, group) for outlier in group.outliers[:_FINDINGS]]
    waits = list(map(sentences.recurring_sentence, group.recurring[:_FINDINGS]))
    stalls = [*waits, *islice(sentences.stall_sentences(group), _FINDINGS)]
    has_stall = bool(waits) or not all(stall.is_warm_up for stall in group.stalls)
    brief = [
        budget,
        *outliers[:1],
        *stalls[:1] * has_stall,
        *(block for topic in whole for block in topic.brief),
        *_kind_lines(kinds, _KINDS_IN_BRIEF),
        *_outside(group, figures, 3),
        *[verdict] * (not outliers and len(group.layers) > 1),
        *stalls[:1] * (not has_stall),
        *outliers[1:],
    ]

    def in_full(rows: Sequence[int], columns: int | None) -> Iterator[Block]:
        yield from [budget, *_outside(group, figures, 5)]
        yield from [verdict] * (not outliers or len(group.outliers) > _FINDINGS) + outliers + stalls
        yield from (block for topic in whole for block in topic.full or topic.brief)
        for kind, most in zip(kinds, rows, strict=False):
            yield from _kind_blocks(kind, group, added, most, columns)
        if rest := kinds[len(rows) :]:
            yield Heading("The other layers")
            yield from _kind_lines(rest, _KINDS_IN_FULL)

    drawn = next((kind for kind in kinds if kind.typical.positions), None)
    return Topic(
        title if title.startswith(group.first.stack) else capitalised(title),  # a stack's name keeps its case
        lead=[sentence for topic in added for sentence in topic.lead],
        brief=brief,
        full=list(in_full(_LATER_GROUPS_ROWS if number else _FIRST_GROUPS_ROWS, _COLUMNS_TOLD)),
        page=list(in_full(_PAGES_ROWS, None)),
        method=[Sentence(METHOD, style="aside"), *(block for topic in added for block in topic.method)] * bool(drawn),
        drawn=list(_drawing(drawn, title, added)) if drawn else (),
        caveats=[caveat for topic in added for caveat in topic.caveats],
        looks=list(_looks(group, figures, [look for topic in added for look in topic.looks])),
        group=number,
    )


def _outside(group: Group, figures: Figures, most: int) -> list[Sentence]:
    """Of the groups that share their steps, the first says it."""
    if not group.step or group is not next(one for one in figures.groups if one.step and one.steps is group.steps):
        return []
    return sentences.largest_work("Outside the layers a step also runs", group.step.outside, group.step.total_ns, most)


def _kind_lines(kinds: list[Kind], most: int) -> list[Sentence]:
    rest = more(len(kinds) - most, "kinds of layer")
    return [*map(sentences.kind_line, kinds[:most]), *(Sentence(text, style="item") for text in rest)]


def _added_to(kind: Kind, added: list[Topic]) -> list[Block]:
    return [block for topic in added if topic.kind == kind.letter for block in topic.full or topic.brief]


def _kind_blocks(kind: Kind, group: Group, added: list[Topic], most: int, columns: int | None) -> Iterator[Block]:
    typical = kind.typical
    if not typical.positions:
        yield sentences.kind_line(kind)
        return
    yield Heading(f"{sentences.kind_title(kind)}: {sentences.layer_sentence(typical)}")
    picture, *kernels = kernel_blocks(kernel_rows(typical), typical.idle_ns / 1000, most, columns)
    yield from [picture, *_added_to(kind, added), *kernels]
    names, notes = short_names(typical.make_up.names), [PARTS_SOURCES[typical.parts_source]]
    telling = {name: names[name] for name in group.telling_kernels(kind)[:1]}
    notes += [f"It runs {short}, which some other layers lack." for short in telling.values()]
    if typical.samples < 0.9 * typical.guides:
        notes.append(f"Only {typical.samples:,} of {typical.guides:,} samples run just these kernels.")
    yield Sentence(" ".join(notes), telling, "aside")


def _drawing(kind: Kind, title: str, added: list[Topic]) -> Iterator[Block]:
    typical = kind.typical
    yield Heading(f"{capitalised(title)}. {sentences.kind_title(kind)}: {sentences.layer_sentence(typical)}")
    picture, *kernels = kernel_blocks(kernel_rows(typical), typical.idle_ns / 1000, columns=_COLUMNS_DRAWN)
    yield from [picture, *_added_to(kind, added), *kernels]
    yield Sentence(f"{_CAPTION} {PARTS_SOURCES[typical.parts_source]} {METHOD}", style="aside")


def _looks(group: Group, figures: Figures, added: list[Look]) -> Iterator[Look]:
    """Each counts by its share of all the steps. Among several groups, a look says whose it is."""
    steps = [like for like in figures.steps if like.ledger.pid == group.first.pid]
    capture_ns = max(sum(len(like.steps) * like.total_ns for like in steps), group.total_ns, 1)
    worth = len(group.passes) / capture_ns  # of a nanosecond in each pass
    whose = ", ".join(sentences.group_words(group, figures)) * (len(figures.groups) > 1)
    held_ns = len(group.steps.steps) * group.steps.total_ns if group.step and group.steps else group.total_ns
    yield from (look._replace(share=look.share * held_ns / capture_ns) for look in added)
    own = [*_faults(group, worth), *(() if added else _largest_kernel(group, worth))]
    yield from (look._replace(whose=whose) for look in own)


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
