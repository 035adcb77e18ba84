import time

import pytest

from stepwatch import report
from tests.reports.html.reading import text_of
from tests.reports.made_up import RUN, MadeUpRun, made_up_window


@pytest.fixture
def run(tmp_path):
    made = MadeUpRun(tmp_path, ranks=4)
    made.train(100)
    return made


def test_a_quiet_run_claims_only_what_was_watched(run):
    run.end()
    page = report(run.folder)
    assert (
        page.headline == "The run finished in 10 s, with no stall, straggler or slowdown reported"
    )
    assert "backward 50% 5.0 s 50 ms forward 30% 3.0 s 30 ms" in text_of(page)


def test_a_stall_counts_once_however_many_ranks_raised_it(run):
    run.stall(seconds=90, culprit=2)
    run.train(200)
    run.end()
    page = report(run.folder)
    assert page.headline == "Rank 2 stalled the job at step 100 for 1m30s"
    for said in ("Stalls 1 1m30s in all", "75.0% of the run", "ranks 0-1, 3 waiting", "sleep(60)"):
        assert said in text_of(page)


def test_stalls_one_after_the_other_stay_apart(run):
    run.stall(seconds=40, culprit=1)
    run.stall(seconds=50, culprit=3)
    run.end()
    page = report(run.folder)
    assert page.headline == "Rank 3 stalled the job at step 100 for 50 s"
    assert "Stalls 2 1m30s in all" in text_of(page)


def test_a_job_killed_in_a_stall_blames_the_culprit_first(run):
    run.profile(made_up_window(saving_pct=90))
    run.stall(seconds=600, culprit=3, recovers=False)
    run.beat("stalled")
    page = report(run.folder)
    assert page.headline == "Rank 3 stalled the job at step 100, and it never recovered"
    assert "ended at least 10m00s into the stall" in text_of(page)
    assert text_of(page).startswith("killed")


def test_a_killed_job_has_its_time_summed_from_the_log(run):
    run.pause("validation", 10)
    run.beat()
    with run.log().open("a") as log:
        log.write('{"format": 1, "time": 17')
    page = report(run.folder)
    assert page.headline == "The job was killed at step 100"
    assert "validation 50% 10 s" in text_of(page)
    assert "a line that was cut off" in text_of(page)


def test_a_job_with_a_fresh_heartbeat_is_not_called_killed(run):
    run.beat(time=time.time() + 3600)
    assert report(run.folder).headline.startswith("The run is still going at step 100")


def test_a_failed_run_says_so_before_its_profile(run):
    run.profile(made_up_window())
    run.end("failed")
    assert report(run.folder).headline == "The run failed at step 100"


@pytest.mark.parametrize(
    ("cost", "headline"), [(0.5, "Rank 2 is slow in data"), (0.1, "Rank 1 holds up the others")]
)
def test_the_costliest_finding_comes_first(run, cost, headline):
    said = {
        "headline": "rank 2 is slow in data",
        "evidence": "it runs on a.b",
        "advice": "try this",
    }
    run.event("straggler", train_step=50, culprit=2, cost_share=cost, message="unused", **said)
    run.profile(made_up_window(late=1, saving_pct=20))
    run.end()
    page = report(run.folder)
    assert page.headline == headline
    assert "It runs on a.b. Found at step 50. What to try Try this." in text_of(page)


def test_a_finding_of_the_first_release_shows_its_message_whole(run):
    said = "STRAGGLER: rank 2, data 9 ms against 1 ms. It runs on a.b. Try this."
    run.event("straggler", train_step=50, culprit=2, phase="data", message=said)
    run.end()
    page = report(run.folder)
    assert page.headline == "Rank 2 is slower than the others in data"
    assert f"Evidence {said} Found at step 50." in text_of(page)


def test_the_verdict_on_a_stall_is_worded_by_its_event(run):
    run.now += 30
    run.event("stall", train_step=100, seconds=30.0, message="STALL on rank 0")
    said = {"headline": "rank 1 hangs", "evidence": "the rest wait", "advice": "look at a.py"}
    run.event("culprit", train_step=100, message="STALL culprit: rank 1", **said)
    run.end()
    page = text_of(report(run.folder))
    assert "Evidence Rank 1 hangs. The rest wait." in page
    assert "What to try Look at a.py." in page


def test_a_profile_alone_claims_nothing_about_stalls(run):
    run.log().write_text("")
    run.profile(made_up_window())
    page = report(run.folder)
    assert page.headline == "Rank 1 holds up the others"
    assert "stall" not in text_of(page).lower()


def test_the_stacks_of_a_rank_that_held_the_gil_are_shown(run):
    (run.folder / "stalls").mkdir()
    (run.folder / f"stalls/{RUN}-rank0-gil.txt").write_text('File "a.py", line 3 in <module>\n')
    assert 'File "a.py", line 3 in <module>' in text_of(report(run.folder))


def test_waiting_for_other_ranks_is_not_counted_as_the_phase_it_fell_in(tmp_path):
    run = MadeUpRun(tmp_path)
    run.now = 100
    times = {"phases": {"forward": 0.2, "backward": 0.7}, "waited": {"backward": 0.6}}
    run.event("pace", train_step=100, steps=100, step_seconds=0.9, **times)
    run.end(phase_seconds={"forward": 20, "backward": 70, "validation": 9.5, "setup": 0.5})
    rows = (
        "waiting for other ranks 60% 1m00s 600 ms forward 20% 20 s 200 ms "
        "backward 10% 10 s 100 ms "
        "validation 9.5% 9.5 s \N{EN DASH} the rest 0.5% 500 ms"
    )
    assert rows in text_of(report(tmp_path))


@pytest.mark.parametrize("has_an_end", [True, False])
def test_a_crash_is_the_headline_in_place_of_the_bare_ending(run, has_an_end):
    said = {"headline": "rank 1 crashed", "evidence": "KeyError: 'x'", "advice": "see a.py"}
    run.event("crash", train_step=100, message="CRASH: rank 1", **said)
    run.end("failed") if has_an_end else run.beat()
    page = report(run.folder)
    assert page.headline == "Rank 1 crashed"
    assert "KeyError: 'x'. What to try See a.py." in text_of(page)
    assert "The run failed" not in text_of(page)
    assert "was killed" not in text_of(page)


def test_both_imbalances_are_shown_and_the_largest_losses_come_last(run):
    run.event("imbalance", headline="stage 1 has more work", evidence="a", cost_share=0.1)
    run.event("imbalance", headline="ranks take turns", evidence="b", cost_share=0.2)
    run.event("pauses", headline="training keeps pausing", evidence="c", cost_share=0.15)
    losses = [("imbalance", "ranks taking turns", 2.0, 0.2), ("pauses", "<b>x</b>", 1.5, 0.15)]
    run.end(
        losses=[
            dict(zip(("kind", "cause", "seconds", "share"), each, strict=True)) for each in losses
        ]
    )
    text = text_of(report(run.folder))
    order = ["Ranks take turns", "Training keeps pausing", "Stage 1 has more", "Largest losses: "]
    assert sorted(order, key=text.index) == order
    assert "Ranks taking turns: 2.0 s, 20% of the training time. <b>x</b>: 1.5 s" in text


@pytest.mark.parametrize("later", [False, True])
def test_a_healthy_window_does_not_speak_for_steps_that_say_otherwise(run, later):
    window = made_up_window()
    window.verdict.kind, window.verdict.headline = "healthy", "no rank holds the others up"
    run.profile(window)
    if later:
        run.event("pauses", headline="training keeps pausing", evidence="c", cost_share=0.15)
    run.end()
    assert ("No rank holds the others up" in text_of(report(run.folder))) != later
