"""Runs `tersa ...` in other processes. They fork from a server that has imported torch, which takes seconds."""

import contextlib
import io
import json
import multiprocessing
import os
import signal
import sys
import uuid

import pytest
from helpers import export_once
from torch.distributed.launcher import LaunchConfig, elastic_launch

from tersa.cli import main
from tersa.training import loop

forks = pytest.mark.xdist_group("forks")  # so that only one worker starts a server
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tersa.jobs.train", "tersa.kinds.vit", "tersa.kinds.network"])


def _printed(*arguments):
    sys.argv, os.environ["GLOO_SOCKET_IFNAME"] = ["tersa", *map(str, arguments)], "lo"
    with contextlib.redirect_stdout(out := io.TextIOWrapper(io.BytesIO())), pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0
    out.seek(0)
    return out.read()


def in_two_processes(*arguments):
    """As `torchrun --nproc-per-node=2` would. Returns the JSON that the first prints; the second must print nothing."""
    rendezvous = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, 2, run_id=uuid.uuid4().hex, max_restarts=0, start_method="forkserver", **rendezvous)
    printed = elastic_launch(config, _printed)(*arguments, "--json")
    assert printed[1] == ""
    return json.loads(printed[0])


def _until_step(last, *arguments):
    step, loop.CHECKPOINT_SECONDS = loop.Loop.step, 0

    def fatal(self, *given):
        if self.progress.step == last:
            os.kill(os.getpid(), signal.SIGKILL)
        step(self, *given)

    loop.Loop.step = fatal
    export_once(pytest.MonkeyPatch())
    _printed(*arguments)


def kill_at_step(step, *arguments):
    (process := CONTEXT.Process(target=_until_step, args=(step, *arguments))).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
