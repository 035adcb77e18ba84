import random

from stepwatch.runtime.profiling.exchange import Delivery, Receiver, Sender
from stepwatch.runtime.profiling.schedule import Window
from stepwatch.runtime.ranks.store import Store, own_connection
from tests.support.ranks import store_on_loopback

WINDOW = Window(5, 7, 10)


def connected():
    server = store_on_loopback()
    client = Store(own_connection(server), "test/")
    return server, Sender(lambda: client), Receiver(Store(server, "test/"))


def test_a_summary_above_the_stores_limit_arrives_and_leaves_nothing_there():
    server, sender, receiver = connected()
    assert receiver.receive() == []
    keys = server.num_keys()
    sent = [
        Delivery(WINDOW, 1, random.Random(0).randbytes(9_000_000)),
        Delivery(WINDOW, 2, None, "a reason"),
    ]
    for delivery in sent:
        sender.deliver(delivery, None)

    assert receiver.receive() == sent
    assert receiver.receive() == []
    assert server.num_keys() == keys


def test_a_sender_that_died_half_way_holds_up_no_other():
    server, sender, receiver = connected()
    server.add("test/count", 1)
    sender.deliver(Delivery(WINDOW, 2, b"summary"), None)

    assert [each.rank for each in receiver.receive()] == [2]


def test_only_an_analysed_trace_is_dropped():
    server, sender, receiver = connected()
    dropped = []
    sender.deliver(Delivery(WINDOW, 1, b"late"), lambda: dropped.append(1))
    sender.deliver(Delivery(WINDOW, 2, b"in time"), lambda: dropped.append(2))
    late, in_time = receiver.receive()
    sender.collect_receipts(wait=False)
    assert dropped == []

    receiver.send_receipts([late], analysed=False)
    receiver.send_receipts([in_time], analysed=True)
    server.check(["test/count"])  # Returns after the sets before it.
    sender.collect_receipts(wait=False)
    assert dropped == [2]
