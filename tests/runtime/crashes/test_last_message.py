import os
import socket

from stepwatch.runtime.crashes.coroner import Coroner
from stepwatch.runtime.run.helper_process import _rank_has_spoken
from stepwatch.runtime.run.sigterm_backstop import SigtermBackstop
from stepwatch.runtime.stalls.sentinel import Sentinel


def test_the_helper_reads_what_a_rank_said_just_before_it_died(monkeypatch):
    rank, helper = socket.socketpair(type=socket.SOCK_DGRAM)
    unsaid, pid = [b"I have had a SIGTERM"], os.getpid()

    def speak_and_die(_):
        while unsaid:
            rank.send(unsaid.pop())
        return "dead"

    monkeypatch.setattr("stepwatch.common.processes.state_of", speak_and_die)
    watchers = Sentinel(helper.send), SigtermBackstop(pid), Coroner(pid, [])
    with rank, helper:
        assert _rank_has_spoken(helper, pid, *watchers)
        assert helper.recv(100) == b"I have had a SIGTERM"
        assert not _rank_has_spoken(helper, pid, *watchers)
