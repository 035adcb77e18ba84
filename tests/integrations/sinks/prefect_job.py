"""Runs flows against the server at $PREFECT_API_URL, and writes what it saw to seen.json."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

from stepwatch.integrations.sinks import PrefectSink
from stepwatch.integrations.sinks._secret import Secret
from tests.integrations.sinks import common
from tests.support.ranks import free_port


def main():
    from prefect import flow, runtime, task

    common.be_patient()
    sink = PrefectSink()
    seen = {"outside": common.failure_of(sink)}

    @task
    def spawning():
        seen["task"] = runtime.task_run.id
        common.deliver_in_spawned_process(sink, common.HALFWAY)

    @flow
    def with_an_outage():
        spawning()
        seen["flow"] = runtime.flow_run.id
        sink.open()
        api_url = sink._target.api_url
        assert api_url.reveal().encode() not in pickle.dumps(sink)
        absent = Secret.hide(f"http://me:{common.SECRET}@127.0.0.1:{free_port()}/api")
        sink._target = sink._target._replace(api_url=absent)
        seen["down"] = common.failure_of(sink)
        sink.open()
        sink(common.HALFWAY)
        sink(replace(common.HALFWAY, percent=60.0, step=120, state="failed"))

    with_an_outage()
    example = common.run_example_here("sink_prefect.py")["train"]
    seen["example"] = str(example(return_state=True).state_details.flow_run_id)
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
