"""What a cluster listens on. Everything here runs on loopback."""

import re
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest
from support import ROOT, command

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore")


def listening(process):
    sockets = (
        each
        for own in (process, *process.children(recursive=True))
        for each in own.net_connections()
    )
    return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}


def test_a_local_cluster_opens_only_its_own_ports_and_admits_no_stranger(monkeypatch):
    from tilestep.plugin.cluster import connection

    monkeypatch.setattr(connection, "usable_count", lambda: 1)
    before = listening(psutil.Process())
    with ExitStack() as opened:
        client = connection.connect("local", 1, opened)
        client.wait_for_workers(1, timeout=100)
        addresses = [client.scheduler.address, *client.nthreads()]
        own = {distributed.comm.get_address_host_port(address) for address in addresses}
        assert listening(psutil.Process()) - before == own
        assert {host for host, _ in own} == {"127.0.0.1"}
        stranger = distributed.Security.temporary()
        stranger.tls_ca_file = client.security.tls_ca_file
        with pytest.raises(OSError):
            distributed.Client(addresses[0], security=stranger, timeout=2)


def test_the_manuals_commands_listen_only_where_they_are_told(tmp_path):
    page = (ROOT / "docs" / "cluster.md").read_text()
    page = re.sub("HOST|OWN", "127.0.0.1", page)
    scheduler, worker = re.findall(r"^dask (.*)", page, re.MULTILINE)
    # Checked first, so that a mistake in the manual opens nothing.
    for line in (scheduler, worker):
        assert "--host 127.0.0.1 " in line
        assert "--dashboard-address 127.0.0.1:" in line
    with ExitStack() as stack:

        def start(line):
            process = psutil.Popen([command("dask"), *line.split()], stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        file = tmp_path / "scheduler.json"
        processes = [start(f"{scheduler} --port 0 --scheduler-file {file}")]
        while not (file.exists() and file.read_text().endswith("}")):
            assert processes[0].poll() is None
            time.sleep(0.05)
        with distributed.Client(scheduler_file=file) as client:
            worker = worker.replace("tcp://127.0.0.1:8786", client.scheduler.address)
            processes.append(start(worker.replace("--nworkers 8", "--nworkers 1")))
            client.wait_for_workers(1, timeout=100)
        assert {host for each in processes for host, _ in listening(each)} == {"127.0.0.1"}
