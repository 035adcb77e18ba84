import random

import pytest

from stepwatch.runtime.profiling.pairing import GlooCalls, GlooEvent, Issued, label_events

MS = 10**6
THREADS = {10: "a", 11: "a", 20: "b", 21: "b"}


def labels(events, issued, threads=THREADS, peer_group=None):
    found = label_events(events, GlooCalls(issued, threads, peer_group))
    return {each.id: (each.group, each.seq) for each in found}


def one_after_another(count, seed=0):
    pick = random.Random(seed)
    issued, events = [], []
    for number in range(count):
        thread, size = pick.choice(list(THREADS)), pick.choice([8, 16])
        issued.append(Issued(THREADS[thread], number, "gloo:all_reduce", size, number * MS))
        events.append(GlooEvent(number, thread, "gloo:all_reduce", size, number * MS + MS // 10))
    return events, issued


@pytest.mark.parametrize("threads", [THREADS, {}])
@pytest.mark.parametrize("lost", ["events", "oldest calls"])
def test_what_is_lost_costs_only_itself(threads, lost):
    for seed in range(30):
        events, issued = one_after_another(40, seed)
        truth = {call.sequence: (call.group, call.sequence) for call in issued}
        if lost == "events":
            events = random.Random(seed).sample(events, 34)
        else:
            issued = issued[9:]
        both = {event.id for event in events} & {call.sequence for call in issued}

        assert labels(events, issued, threads) == {number: truth[number] for number in both}


def test_groups_whose_workers_start_in_the_other_order_stay_apart():
    issued = [Issued("a", 5, "gloo:all_reduce", 8, 0), Issued("b", 9, "gloo:all_reduce", 8, MS)]
    events = [
        GlooEvent(1, 20, "gloo:all_reduce", 8, 2 * MS),
        GlooEvent(2, 10, "gloo:all_reduce", 8, 3 * MS),
    ]

    assert labels(events, issued) == {1: ("b", 9), 2: ("a", 5)}


def test_buckets_that_start_in_the_other_order_are_told_by_size():
    issued = [Issued("a", 1, "gloo:all_reduce", 8, 0), Issued("a", 2, "gloo:all_reduce", 99, MS)]
    events = [
        GlooEvent(1, 11, "gloo:all_reduce", 99, MS),
        GlooEvent(2, 10, "gloo:all_reduce", 8, 3 * MS),
    ]

    assert labels(events, issued) == {1: ("a", 2), 2: ("a", 1)}


def test_events_without_sizes_and_sends_are_labelled():
    issued = [Issued("a", 1, "gloo:broadcast", 8, 0)]
    events = [GlooEvent(1, 10, "gloo:broadcast", None, MS), GlooEvent(2, 1, "gloo:send", 4, 2 * MS)]

    assert labels(events, issued) == {1: ("a", 1)}
    assert labels(events, issued, peer_group="b") == {1: ("a", 1), 2: ("b", None)}
