import pickle
from contextlib import ExitStack

import pytest

from stepwatch.integrations._intercept import intercept


class Owner:
    def method(self, value):
        return value


@pytest.mark.parametrize("first_out", [0, 1])
@pytest.mark.parametrize("attributes", [{}, {"method": str}])
def test_two_intercepts_come_off_in_either_order(attributes, first_out):
    owner, undos = Owner(), [ExitStack(), ExitStack()]
    vars(owner).update(attributes)
    intercept(undos[0], owner, "method", lambda call, value: call(value) + "0")
    intercept(undos[1], owner, "method", lambda call, value: call(value) + "1")
    assert owner.method(value="v") == "v01"
    assert pickle.loads(pickle.dumps(owner)).method("v") == "v"
    undos[first_out].close()
    assert owner.method("v") == f"v{1 - first_out}"
    undos[1 - first_out].close()
    assert vars(owner) == attributes


def test_a_method_that_is_gone_costs_a_warning(log):
    intercept(ExitStack(), Owner(), "absent", print)
    assert log.having("this Owner has no absent")
