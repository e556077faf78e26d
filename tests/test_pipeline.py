"""Pipeline stages, chunks of a model on one rank, and what a tower's depth may label."""

import json
from dataclasses import dataclass

import pytest

from support.labels import labelled
from support.nested import Kernel, Recording, blocks, causal_lm, embedding, layer, layers, module, note, record
from support.product import label
from support.records import kernels, launches

WORK = ("rms_norm", "gemm_qkv", "rope", "flash_fwd", "gemm_out", "post_norm", "gemm_up", "silu", "gemm_down")
HEAD = ("final_norm", "gemm_head", "softmax", "argmax")


@dataclass
class Distributed:
    recording: Recording
    info: dict

    def write(self, path):
        path.write_text(json.dumps({"distributedInfo": self.info, "traceEvents": self.recording.events}))
        return path


def in_pipeline(recording, rank, ranks, group="mesh_pp"):
    return Distributed(recording, {"rank": rank, "world_size": 8, "pg_config": [{"pg_desc": group, "ranks": ranks}]})


def config(folder, **fields):
    (path := folder / "config.json").write_text(json.dumps(fields))
    return "--config", path


def unmarked_stage():
    return record(*[module("Stage", *layers(blocks(4)))] * 2)


def numbers(result):
    return sorted(list(dict.fromkeys(map(tuple, passes))) for passes in result.rows.values())


@pytest.mark.parametrize("name", ["tp8_pp2-1767225600.1-TP-0.json", "bench-pp512-tg128.json", "dp1_pp2_tp4.json"])
def test_a_users_own_pp_in_a_file_name_is_no_stage(tmp_path, name):
    labelled(tmp_path, unmarked_stage(), name=name).is_exact()


def test_the_configs_whole_depth_is_no_later_stage(tmp_path):
    name, recording = "run-TP-8-PP-1.json", unmarked_stage()
    labelled(tmp_path, recording, *config(tmp_path, num_hidden_layers=4), name=name).is_exact()
    assert "later pipeline stage" in labelled(tmp_path, recording, "--num-layers", 4, name=name).refusal


@pytest.mark.parametrize("group", ["mesh_pp", "PIPELINE_MODEL_PARALLEL_GROUP"])
def test_the_ranks_place_in_its_pipeline_group_is_its_stage(tmp_path, group):
    first, second = (in_pipeline(unmarked_stage(), rank, [2, 6], group) for rank in (2, 6))
    assert numbers(labelled(tmp_path, first)) == [[(0, 1, 2, 3)]]
    assert "PP 1 by the trace's distributedInfo" in labelled(tmp_path, second).refusal
    assert numbers(labelled(tmp_path, second, "--first-layer", 4)) == [[(4, 5, 6, 7)]]


@pytest.mark.parametrize(("size", "code"), [(2, 0), (3, 3)])
def test_one_first_layer_numbers_a_folder_of_two_stages_and_no_more(tmp_path, size, code):
    for rank in range(size):
        in_pipeline(unmarked_stage(), rank, list(range(size))).write(tmp_path / f"rank{rank}.json")
    done = label(tmp_path, "--check", "--first-layer", 4)
    assert (done.code, (done.stdout + done.stderr).count("L4-L7")) == (code, int(size == 2))


def after_a_transfer(**transfer):
    return record(
        Kernel("nccl_SendRecv", stream=20, **transfer),
        Kernel("prepare", gap_us=50),
        module("Stage", *layers(blocks(4))),
    )


def test_a_run_of_one_process_has_no_stages(tmp_path):
    assert "a receive comes" in labelled(tmp_path, after_a_transfer()).refusal
    assert labelled(tmp_path, Distributed(after_a_transfer(), {"rank": 0, "world_size": 1})).stacks


def test_a_transfer_that_the_layers_do_not_wait_for_is_no_receive(tmp_path):
    launches(from_another_thread := after_a_transfer())[0]["tid"] = 99
    kernels(still_running := after_a_transfer())[0]["dur"] = 300
    for recording in (from_another_thread, still_running):
        labelled(tmp_path, recording).is_exact()


def verdict(folder, info, *flags, lead="prepare", work=WORK, scopes=True):
    model = module("Stage", lead, "add_positions", *(module("Block", *work) for _ in range(4)), *HEAD)
    result = labelled(folder, Distributed(record(model, model, scopes=scopes), info), "--num-layers", 4, *flags)
    (stack,) = result.report["stacks"]
    assert any("later pipeline stage" in note for note in result.report["notes"]) == (
        stack["verification"] != "verified"
    )
    return stack["verification"]


@pytest.mark.parametrize("scopes", [True, False])
def test_a_rank_of_several_that_shows_no_embedding_has_no_verified_l0(tmp_path, scopes):
    info = {"rank": 2, "world_size": 4}
    assert verdict(tmp_path, info, scopes=scopes) == "unverified"
    assert verdict(tmp_path, info, "--first-layer", 0, scopes=scopes) == "asserted"
    assert verdict(tmp_path, info, *config(tmp_path, num_hidden_layers=4), scopes=scopes) == "verified"
    assert verdict(tmp_path, {"rank": 0, "world_size": 4}, scopes=scopes) == "verified"
    for lead in ("index_select", "vectorized_gather_kernel", "cudnn_convolution_fprop"):
        assert verdict(tmp_path, info, lead=lead, scopes=scopes) == "verified"


@pytest.mark.parametrize(
    ("groups", "exchange", "expected"),
    [
        ([[0, 1, 2, 3], [2]], ["nccl_all_reduce"], "verified"),
        ([[0, 1, 2, 3], [2]], [], "unverified"),
        ([[0, 1, 2, 3], [2, 3], [0, 2]], ["nccl_all_reduce"], "unverified"),
    ],
    ids=["tensor parallel", "four stages", "two stages of two"],
)
def test_layers_that_span_every_rank_leave_no_room_for_stages(tmp_path, groups, exchange, expected):
    info = {"rank": 2, "world_size": 4, "pg_config": [{"pg_desc": "undefined", "ranks": ranks} for ranks in groups]}
    assert verdict(tmp_path, info, work=(*WORK, *exchange)) == expected


def interleaved(*first_layers, scopes=True):
    chunks = [
        module("Chunk", *[embedding()] * (not first), *(layer(first + n, module("Block", *WORK)) for n in range(4)))
        for first in first_layers
    ]
    return record(*[each for chunk in chunks for each in ("nccl_SendRecv", chunk, "nccl_SendRecv")] * 3, scopes=scopes)


@pytest.mark.parametrize("name", ["rank-1.json", "run-TP-0-PP-1.json"])
def test_each_chunk_on_a_rank_needs_its_own_first_layer(tmp_path, name):
    recording = interleaved(4, 12)
    assert "runs 2 chunks" in labelled(tmp_path, recording, "--first-layer", 4, name=name).refusal
    labelled(tmp_path, recording, "--first-layer", "4,12", name=name).is_exact()
    assert "gives 3 numbers" in labelled(tmp_path, recording, "--first-layer", "4,12,20", name=name).refusal


@pytest.mark.parametrize("name", ["rank-0.json", "run-TP-0-PP-0.json"])
def test_only_the_chunk_with_the_embedding_starts_at_zero(tmp_path, name):
    recording = interleaved(0, 8)
    assert numbers(labelled(tmp_path, recording, name=name)) == [[(0, 1, 2, 3)]]
    for stated in ("8", "0,8"):
        labelled(tmp_path, recording, "--first-layer", stated, name=name).is_exact()


def test_annotated_chunks_take_the_numbers_that_the_user_confirms(tmp_path):
    chunks = [layers((note(f"layers.{first + n}", *WORK) for n in range(4)), first) for first in (4, 12)]
    recording = record(*[each for chunk in chunks for each in ("nccl_SendRecv", *chunk, "nccl_SendRecv")] * 3)
    assert numbers(labelled(tmp_path, recording, "--first-layer", 12)) == [[(12, 13, 14, 15)]]
    labelled(tmp_path, recording, "--first-layer", "4,12").is_exact()


def test_unscoped_chunks_are_told_apart_by_the_embedding(tmp_path):
    recording = interleaved(0, 8, scopes=False)
    assert "runs 2 chunks" in labelled(tmp_path, recording, "--num-layers", 4, "--first-layer", 8).refusal
    result = labelled(tmp_path, recording, "--num-layers", 4, "--first-layer", "0,8")
    assert numbers(result) == [[(0, 1, 2, 3)], [(8, 9, 10, 11)]]


def unscoped(lead, depth, work=WORK):
    return [lead, "add_positions", *work * depth, *HEAD]


TOWER = tuple(f"vit_{name}" for name in WORK)


@pytest.mark.parametrize("text", [{"num_hidden_layers": 12}, {}], ids=["another model's", "no text depth"])
def test_a_towers_depth_labels_only_what_shows_that_tower(tmp_path, text):
    flags = config(tmp_path, text_config=text, vision_config={"depth": 6})
    assert "only a tower's depth" in labelled(tmp_path, record(*unscoped("index_select", 6) * 3), *flags).refusal
    tower = record(*unscoped("cudnn_convolution_fprop", 6, TOWER) * 3)
    assert [stack[1:] for stack in labelled(tmp_path, tower, *flags).stacks] == [(6, 3)]


def test_the_main_stack_vouches_for_its_tower_unless_that_keeps_a_cache(tmp_path):
    flags = config(tmp_path, text_config={"num_hidden_layers": 9}, vision_config={"depth": 6})
    for work, depths in ((TOWER, [6, 9]), ((*TOWER, "reshape_and_cache"), [9])):
        recording = record(*(unscoped("gemm_in", 6, work) + unscoped("index_select", 9)) * 3)
        assert [depth for _, depth, _ in labelled(tmp_path, recording, *flags).stacks] == depths


def test_a_scoped_stage_as_deep_as_the_tower_does_not_fit_the_config(tmp_path):
    flags = config(tmp_path, text_config={"num_hidden_layers": 8}, vision_config={"depth": 4})
    assert "fits no stack" in labelled(tmp_path, unmarked_stage(), *flags).refusal


def test_scopes_need_no_depth_from_a_config_that_states_only_its_towers(tmp_path):
    flags = config(tmp_path, text_config={}, vision_config={"depth": 24})
    labelled(tmp_path, record(causal_lm(*layers(blocks(4)))), *flags).is_exact()
