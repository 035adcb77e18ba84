import pickle
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from stepwatch.integrations._patching import Patch, apply_patches


class Owner:
    def method(self, value):
        return value


def append_to_result(undo, owner, text):
    callback = SimpleNamespace(append=lambda call, value: call(value) + text)
    assert apply_patches(undo, callback, owner, [Patch("method", around="append")])


@pytest.mark.parametrize("first_out", [0, 1])
@pytest.mark.parametrize("attributes", [{}, {"method": str}])
def test_two_patches_come_off_in_either_order(attributes, first_out):
    owner, undos = Owner(), [ExitStack(), ExitStack()]
    vars(owner).update(attributes)
    append_to_result(undos[0], owner, "0")
    append_to_result(undos[1], owner, "1")
    assert owner.method(value="v") == "v01"
    assert pickle.loads(pickle.dumps(owner)).method("v") == "v"
    undos[first_out].close()
    assert owner.method("v") == f"v{1 - first_out}"
    undos[1 - first_out].close()
    assert vars(owner) == attributes


def test_the_objects_dict_is_not_asked_for_since_that_slows_its_attributes():
    asked = []

    class Watched(Owner):
        def __getattribute__(self, name):
            asked.append(name)
            return super().__getattribute__(name)

    owner = Watched()
    with ExitStack() as undo:
        append_to_result(undo, owner, "0")
        assert owner.method("v") == "v0"
    assert "method" in asked and "__dict__" not in asked
    assert vars(owner) == {}


def test_a_method_that_is_gone_costs_a_warning(log):
    assert not apply_patches(ExitStack(), None, Owner(), [Patch("gone.method", optional=True)])
    assert log.warnings == []
    assert not apply_patches(ExitStack(), None, Owner(), [Patch("absent")])
    assert log.having("this Owner has no absent")


def test_what_follows_a_method_also_follows_its_exception():
    calls, root = [], SimpleNamespace(owner=Owner())
    callback = SimpleNamespace(begin=lambda: calls.append("in"), end=lambda: calls.append("out"))
    apply_patches(ExitStack(), callback, root, [Patch("owner.method", "begin", "end")])
    with pytest.raises(TypeError):
        root.owner.method()
    assert calls == ["in", "out"]
