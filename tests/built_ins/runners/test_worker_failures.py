import http.server
import os
import signal
import socket
import threading
import traceback

import numpy as np
import psutil
import pytest

import rltrain
from built_ins.runners.support import ENVS, SMALL, Watcher, survivors, train

COUNTER = [*SMALL, f"env.id={ENVS}:Counter", "metrics.every_steps=1"]


def assert_only_whole_episodes(watcher, count):
    fragments = rltrain.Episodes.concatenate(watcher.fragments)
    assert len(set(fragments.ids)) == len(fragments) == len(watcher.episodes) == count
    np.testing.assert_array_equal(fragments.columns["obs"][:, 0], np.tile(np.arange(6), count))


def test_workers_that_die_or_hang_are_replaced(runner, tmp_path):
    pids = set()

    def break_one(fault):
        def action(run):
            pids.update(run.call_envs("pid"))
            run.call_envs("level_up")
            run.call_envs("break_down", fault, str(tmp_path / fault))

        return action

    # The first level is in the checkpoint that precedes the first step, and the others are only in calls.
    watcher = Watcher({0: lambda run: run.call_envs("level_up"), 1: break_one("exit"), 2: break_one("hang")})
    result = train(tmp_path / "run", *runner, *COUNTER, "runner.timeout=2", "stop.env_steps=80", callbacks=[watcher])

    assert (result.env_steps, result.metrics["worker_restarts"]) == (80, 2)
    assert_only_whole_episodes(watcher, 16)
    assert [set(part.columns["obs"][part.last_rows, 1]) for part in watcher.fragments] == [{1}, {2}, {3}, {3}]
    assert not survivors(pids)

    if runner == ["runner=subprocess"]:  # a resumed run gives no episode the id of an earlier one
        rltrain.resume(tmp_path / "run", ["stop.env_steps=100"], callbacks=[later := Watcher()])
        assert not set(later.fragments[0].ids) & {episode for part in watcher.fragments for episode in part.ids}


@pytest.mark.slow
def test_replacements_have_a_limit(tmp_path):
    watcher = Watcher({0: lambda run: run.call_envs("break_down", "exit")})
    with pytest.raises(rltrain.UserError, match=r"Worker 0 died \(exit code 7\).*runner.max_restarts=1"):
        overrides = ["runner.workers=1", "runner.max_restarts=1"]
        train(tmp_path, "runner=subprocess", *COUNTER, *overrides, callbacks=[watcher])


def test_an_error_in_an_env_keeps_its_type_and_traceback(runner, tmp_path):
    pids = []

    def begin(run):
        with pytest.raises(rltrain.UserError, match="Did you mean 'level_up'"):
            run.call_envs("levelup")
        pids.extend(run.call_envs("pid") + run.call_envs("start_simulator"))
        run.call_envs("break_down", "raise", str(tmp_path / "once"))

    with pytest.raises(ValueError, match=r"^boom\nIn worker \d:") as caught:
        train(tmp_path / "run", *runner, *COUNTER, callbacks=[Watcher({0: begin})])
    assert 'raise ValueError("boom")' in "".join(traceback.format_exception(caught.value))
    assert len(pids) == 8
    assert not survivors(pids)


def test_the_trainer_fails_while_results_are_unread(tmp_path):
    pids = []
    watcher = Watcher({0: lambda run: pids.extend(run.call_envs("start_simulator")), 1: lambda run: 1 / 0})
    overrides = ["runner.overlap=true", "runner.workers=1", "runner.fragment_length=8", "algorithm.batch_size=32"]
    wide = "env.wrappers=[{id:FrameStackObservation,kwargs:{stack_size:4000}}]"  # 32 kB a step
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, "runner=subprocess", *COUNTER, *overrides, wide, callbacks=[watcher])
    assert watcher.fragments[0].columns["obs"].nbytes > 2**20
    assert not survivors(pids)


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "127.0.0.1", "ray://127.0.0.1:{port}"])
def test_a_bad_cluster_address(address, own_ray, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = address.format(port=closed.getsockname()[1])
        with pytest.raises(rltrain.UserError, match=f"runner.address={address} .*HOST:PORT"):
            train(tmp_path, "runner=ray", f"runner.address='{address}'")


def test_an_address_where_something_else_listens(own_ray, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(rltrain.UserError, match=r"No Ray cluster.*another kind of server"):
            train(tmp_path, "runner=ray", f"runner.address=127.0.0.1:{server.server_port}")


@pytest.mark.slow
def test_a_ray_node_dies(cluster, tmp_path):
    def kill_node(run):
        raylets = {psutil.Process(pid).ppid() for pid in run.call_envs("pid")}
        assert len(raylets) == 2
        assert cluster["second_raylet"] in raylets
        raylet = psutil.Process(cluster["second_raylet"])
        for process in [raylet, *raylet.children(recursive=True)]:
            os.kill(process.pid, signal.SIGKILL)

    watcher = Watcher({2: kill_node})
    overrides = ["runner=ray", f"runner.address={cluster['address']}", "stop.env_steps=80"]
    result = train(tmp_path, *overrides, *COUNTER, callbacks=[watcher])
    assert result.env_steps == 80
    assert result.metrics["worker_restarts"] in (1, 2)  # Ray may try the dead node once more before it notices
    assert_only_whole_episodes(watcher, 16)
