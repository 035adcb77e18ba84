import pytest

from stepwatch.analysis.call_table import Call, Transfer
from tests.analysis.readers.traces import (
    AUTOGRAD,
    annotation,
    event,
    job,
    launched,
    operator,
    read,
    tensor,
    training,
)

GENERIC = "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)"
GROUPS = {"0": [0, 1, 2, 3], "5": [1, 3]}


def stated(name, elements_in, elements_out, **more):
    return {
        "Collective_name": name, "In_msg_nelems": elements_in, "Out_msg_nelems": elements_out,
        "dtype": "BFloat16", "Group_size": 2, "Process_Group_Name": "5", **more,
    }  # fmt: skip


def only(events, keys=None):
    (collective,) = read(events, keys or job(groups=GROUPS)).collectives
    return collective


def test_a_collective_has_the_kernels_time_and_the_annotations_name(either_size):
    assert read(training()).collectives[1] == Call(
        "all_reduce", 1520, 1670, 1515, 6, 4000, lane="20", input_bytes=4000
    )


def test_an_annotation_on_another_thread_is_not_the_kernels():
    events = [annotation("nccl:broadcast", 0, 50, AUTOGRAD), *launched(GENERIC, 10, 20, 5)]
    assert only(events).operation == "unknown"


@pytest.mark.parametrize("on_kernel", [True, False])
@pytest.mark.parametrize(
    ("name", "sizes", "operation", "whole"),
    [
        ("allreduce", (10, 10), "all_reduce", 20),
        ("_allgather_base", (10, 20), "all_gather", 40),
        ("allgather_into_tensor_coalesced", (10, 20), "all_gather", 40),
        ("_reduce_scatter_base", (20, 10), "reduce_scatter", 40),
        ("reduce_scatter_tensor_coalesced", (20, 10), "reduce_scatter", 40),
        ("all_to_allv", (10, 30), "all_to_all", 20),
    ],
)
def test_stated_metadata_is_used(on_kernel, name, sizes, operation, whole):
    facts = stated(name, *sizes, Seq=17)
    events = launched(GENERIC, 10, 20, 5, **(facts if on_kernel else {}))
    events.append(operator("record_param_comms", 5, 10, **({} if on_kernel else facts)))
    events.append(operator("record_param_comms", 30, 10, **stated("wait", 0, 0)))
    found = only(events)
    assert (found.operation, found.bytes) == (operation, whole)
    assert (found.group, found.group_size, found.sequence) == ("5", 2, 17)


@pytest.mark.parametrize(
    ("arguments", "members"),
    [
        ({"Process_Group_Ranks": "[1, 5]"}, (1, 5)),
        (
            {"Process_Group_Ranks": "[1, ..., 5]", "Global_rank_start": 1, "Global_rank_stride": 4},
            (1, 5),
        ),
        ({"Process_Group_Ranks": "[1, ..., 5]"}, None),
    ],
)
def test_a_group_is_learned_from_its_kernels(arguments, members):
    events = launched(GENERIC, 10, 20, 5, **stated("allreduce", 1, 1, **arguments))
    assert read(events, job(world_size=8)).groups.get("5") == members


@pytest.mark.parametrize("ranks", ["[0, 1, 2, 3]", "[0, ..., 3]", []])
def test_a_listed_group_may_give_its_ranks_as_text_or_not_at_all(ranks):
    keys = job(groups={"0": [0, 1, 2, 3]})
    keys["distributedInfo"]["pg_config"][0]["ranks"] = ranks
    summary = read(training(), keys)
    assert (summary.groups, summary.collectives[0].group) == ({"0": (0, 1, 2, 3)}, "0")


def test_a_barrier_is_not_its_all_reduce():
    events = launched("ncclDevKernel_AllReduce_Sum_f32", 10, 20, 5, **stated("allreduce", 1, 1))
    found = only([operator("c10d::barrier", 0, 15), *events])
    assert (found.operation, found.bytes) == ("barrier", 0)


@pytest.mark.parametrize(
    ("name", "arguments", "operation"),
    [
        ("nccl:send 0->1", {}, "send"),
        ("nccl:recv 0<-1", {}, "recv"),
        ("nccl:x", {"Src_Rank": 3}, "recv"),
    ],
)
def test_a_peer_is_a_global_rank(name, arguments, operation):
    kernel = launched(GENERIC, 10, 20, 5, **stated(operation, 4, 4, Seq=2, **arguments))
    found = only([annotation(name, 5, 10), *kernel])
    assert (found.operation, found.peer, found.bytes, found.sequence) == (operation, 3, 8, None)


def test_a_batch_of_sends_and_receives_lists_its_parts():
    def queued(name, at, elements, **peer):
        facts = stated(name.strip("_"), elements, elements, **peer)
        return [
            operator(f"c10d::{name}", at, 8),
            operator("record_param_comms", at + 1, 5, **facts),
        ]

    events = [
        *queued("send", 0, 4, Dst_Rank=3), *queued("recv_", 10, 6, Src_Rank=3),
        annotation("nccl:coalesced", 20, 10), *launched(GENERIC, 25, 40, 5),
        *queued("send", 100, 5, Dst_Rank=3), *launched(GENERIC, 125, 140, 5),
    ]  # fmt: skip
    both, single = read(events, job(groups=GROUPS)).collectives
    assert (both.operation, both.bytes, both.group, both.start) == ("send_recv", 20, "5", 40)
    assert both.transfers == (Transfer("send", 3, 8), Transfer("recv", 3, 12))
    assert (single.operation, single.peer, single.bytes) == ("send", 3, 10)


def test_a_kernel_launched_before_the_trace_comes_first_and_has_no_step(either_size):
    early = event("kernel", "ncclKernel_AllReduce_RING_LL", 517, 2, 20, correlation=1)
    found = read([*training(), early]).collectives
    assert [(each.operation, each.issued, each.step) for each in found[:2]] == [
        ("all_reduce", None, None),
        ("all_reduce", 515, 5),
    ]


def test_a_kernel_that_runs_late_belongs_to_the_step_that_launched_it():
    found = read([*training(), *launched(GENERIC, 990, 1600, 5, stream=21)]).collectives
    assert [(each.start, each.step) for each in found[:3]] == [(520, 5), (1600, 5), (1520, 6)]


@pytest.mark.parametrize(
    ("name", "backend", "operation"),
    [
        ("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevComm*)", "nccl", "reduce_scatter"),
        ("void rccl_main_kernel<1, false>(ncclDevComm*)", "nccl", "unknown"),
        ("ncclSymkDevKernel_AllGather_LLMC(ncclSymkDevArgs)", "nccl", "all_gather"),
        (
            "void (anonymous namespace)::multimem_all_reduce_kernel<float>(int)",
            "symm_mem",
            "all_reduce",
        ),
        ("void two_shot_all_reduce_kernel_inplace<c10::BFloat16, 16>()", "symm_mem", "all_reduce"),
        ("c10d::symmetric_memory::barrier_kernel(unsigned int**)", "symm_mem", "barrier"),
        ("c10d::nvshmem_extension::allToAllV(void*)", "symm_mem", "all_to_all"),
        ("void deep_ep::intranode::dispatch<8, 768>(int4*)", "expert_parallel", "dispatch"),
        ("void deep_ep::internode_ll::combine<false>(void*)", "expert_parallel", "combine"),
        ("void dpsk::ep::internode::dispatch<8>(int4*)", "expert_parallel", "dispatch"),
        ("void dpsk::ep::internode::notify_dispatch<8>(int*)", "expert_parallel", "notify"),
        ("void dpsk::ep::internode::cached_notify<8>(int*)", "expert_parallel", "notify"),
        ("void (anonymous namespace)::all_reduce_two_shot_kernel<half>()", "custom", "all_reduce"),
        ("void all_reduce_one_shot_push_kernel<half, 4u>(Params)", "custom", "all_reduce"),
        ("void vllm::cross_device_reduce_2stage<half, 8>(int)", "custom", "all_reduce"),
    ],
)
def test_communication_kernels_are_recognised(either_size, name, backend, operation):
    summary = read([*launched(name, 5, 10, 30, stream=33), *training()])
    found = summary.collectives[0]
    assert (found.backend, found.operation, found.issued) == (backend, operation, 5)
    assert summary.compute[0, 0] == 200.5


@pytest.mark.parametrize(
    "name",
    [
        "void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)",
        "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
        "triton_poi_fused_one_shot_all_reduce_add_0",
        "void deep_ep::layout::get_dispatch_layout<256>(long const*)",
        "void dpsk::ep::internode::get_dispatch_layout<256>(long const*)",
        "void copy_kernel<ncclDataType_t>(ncclComm*)",
    ],
)
def test_compute_kernels_with_telling_names_stay_compute(name):
    summary = read(launched(name, 0, 10, 30))
    assert (summary.collectives, summary.compute.tolist()) == ([], [[0, 30]])


def test_a_symmetric_memory_kernel_takes_its_size_from_its_operator():
    call = operator("symm_mem::one_shot_all_reduce", 0, 20, **tensor(8, 4, kind="c10::Half"))
    assert only([call, *launched("one_shot_all_reduce_kernel", 5, 10, 30)]).bytes == 64
