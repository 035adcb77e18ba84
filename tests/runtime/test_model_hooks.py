import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stepwatch.runtime.pytorch.model_hooks import watch_model
from stepwatch.runtime.steps.recorder import Recorder
from tests.support.clock import FakeClock

pytestmark = pytest.mark.usefixtures("no_faults")


class Timed(torch.nn.Linear):
    """Takes 2 s forward and 3 s backward on a fake clock."""

    def forward(self, rows, clock):
        clock.advance(2)
        hidden = super().forward(rows)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: clock.advance(3))
        return {"extra": None, "loss": (hidden * 2).sum()}


def test_phases_of_a_plain_loop_also_under_accumulation():
    clock, model = FakeClock(), Timed(4, 1)
    recorder, optimizer = Recorder(clock), torch.optim.SGD(model.parameters())
    unhook = watch_model(recorder, model, mark_phases=True)
    for batch in range(2):
        recorder.enter("data")
        clock.advance(1)
        model(torch.ones(4), clock)["loss"].backward()
        if batch == 1:
            optimizer.step(lambda: clock.advance(4))
        clock.advance(5)
        recorder.end_step()
    assert [step.phases for step in recorder.drain()[0]] == [(1, 2, 3, 0, 5), (1, 2, 3, 4, 5)]
    recorder.enter("validation")
    model(torch.ones(4), clock)["loss"].backward()
    assert recorder.position().phase == "validation"
    unhook()
    recorder.enter("data")
    model(torch.ones(4), clock)
    optimizer.step()
    assert recorder.position().phase == "data"


def test_copies_of_a_hooked_model_work_and_hold_nothing_of_ours():
    recorder, model, saved = Recorder(), torch.nn.Linear(4, 1), io.BytesIO()
    unhook = watch_model(recorder, model, mark_phases=True)
    torch.save(model, saved)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    unhook()
    recorder.enter("data")
    assert all(torch.equal(each(torch.ones(4)), model(torch.ones(4))) for each in copies)
    assert recorder.position().phase == "data"
    assert b"stepwatch." not in saved.getvalue()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_hooked_model_and_its_copies_can_be_scripted():
    recorder, model, saved = Recorder(), torch.nn.Sequential(torch.nn.Linear(4, 1)), io.BytesIO()
    attributes, rows = set(vars(model)), torch.ones(4)
    own = model.register_forward_hook(lambda *_: None)
    unhooks = [watch_model(each, model, mark_phases=True) for each in (recorder, Recorder())]
    assert list(copy.deepcopy(model)._forward_hooks) == [own.id]
    own.remove()
    unhooks.pop()()
    torch.save(model, saved)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    for each in (*copies, model):
        assert torch.equal(torch.jit.script(each)(rows), each(rows))

    torch.optim.SGD(model.parameters()).step()
    recorder.enter("data")
    model(rows)
    assert recorder.position().phase == "forward"

    torch.jit.script(model)
    unhooks.pop()()
    for each in (*copies, model):
        assert set(vars(each)) - attributes == {"__overloads__"}  # TorchScript adds that.
        assert not each._forward_hooks
        assert not each._forward_pre_hooks


def test_a_model_that_copies_itself_gets_hooks_that_do_nothing():
    recorder, saved = Recorder(), io.BytesIO()
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 1))
    unhook = watch_model(recorder, model, mark_phases=True)
    twin = copy.deepcopy(model)
    unhook()
    recorder.enter("data")
    assert torch.equal(twin(torch.ones(4)), model(torch.ones(4)))
    assert recorder.position().phase == "data"
    torch.save(twin._forward_hooks, saved)
    assert b"stepwatch." not in saved.getvalue()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test captures for real")
def test_a_hooked_model_has_no_hooks_for_graph_capture_to_refuse():
    model = torch.nn.Linear(4, 1)
    unhook = watch_model(Recorder(), model, mark_phases=True)
    with pytest.raises((RuntimeError, AssertionError)) as error:
        torch.cuda.make_graphed_callables(model, (torch.ones(4),))
    unhook()
    assert "hooks" not in str(error.value)


@pytest.mark.gpu
def test_a_hooked_model_can_be_graphed():
    model, rows = torch.nn.Linear(4, 1).cuda(), torch.ones(4).cuda()
    recorder, expected = Recorder(), model(rows).detach()
    recorder.use_device(rows.device)
    unhook = watch_model(recorder, model, mark_phases=True)
    recorder.enter("data")
    assert torch.equal(torch.cuda.make_graphed_callables(model, (rows,))(rows), expected)
    unhook()


def test_a_replica_on_another_thread_computes_with_its_own_weights():
    model = torch.nn.Linear(4, 1, bias=False)
    unhooks = [watch_model(Recorder(), model, mark_phases=True) for _ in range(2)]
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.ones(1, 4), None
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(replica, torch.ones(4)).result().item() == 4
    for unhook in unhooks:
        unhook()


def test_a_hooked_model_compiles_to_one_graph():
    model = torch.nn.Sequential(torch.nn.Linear(4, 1))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    recorder = Recorder()
    unhooks = [watch_model(recorder, each, mark_phases=True) for each in (model, compiled)]
    recorder.enter("data")
    compiled(torch.ones(4)).sum().backward()
    for unhook in unhooks:
        unhook()
    assert recorder.usual_seconds("backward") is not None
