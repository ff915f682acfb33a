"""Connects to a Dask scheduler, or starts one on loopback that only this process can use."""

import logging
import os
import subprocess
import sys
from contextlib import ExitStack, suppress

from distributed import Client, LocalCluster, Security
from distributed.comm import get_address_host_port

from tilestep.passes.measure.children import Child
from tilestep.passes.measure.cores import usable_count
from tilestep.schedules.errors import InputError, TilestepError

CONNECT_SECONDS = 10
_ANY_LOOPBACK_PORT = "127.0.0.1:0"
# Dask starts a web server even without a dashboard, and no option prevents that.
_STOP_WEB_SERVER = "def dask_setup(worker): worker.http_server.stop()"


def connect(address: str, threads: int, opened: ExitStack) -> Client:
    """All that it starts ends with `opened`."""
    # Failures become our errors. Dask gives the client's logger a level of its own.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        is_local = address.lower() == "local"
        # Otherwise any user of this machine could run code on our workers.
        security = Security.temporary() if is_local else Security()
        if is_local:
            address = _start_local(threads, security, opened)
        # A client that fails on either of these would not end cleanly.
        get_address_host_port(address)
        if address.startswith("tls:") and not security.get_connection_args("client")["ssl_context"]:
            raise ValueError("Dask's configuration names no TLS certificates")
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False, security=security)
    except (ValueError, TypeError) as error:
        raise InputError(f"--cluster {address}: {error}") from None
    except (OSError, RuntimeError) as error:
        raise TilestepError(f"--cluster {address}: cannot reach a scheduler: {error}") from None
    opened.callback(_close_quietly, client)
    return client


def _start_local(threads: int, security: Security, opened: ExitStack) -> str:
    """Dask's own launcher would import the caller's script again in each worker."""
    if not (count := usable_count() // threads):
        raise InputError(f"{threads} threads need as many usable cores")
    scheduler = LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        security=security,
        dashboard_address=_ANY_LOOPBACK_PORT,
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )
    opened.callback(_close_quietly, scheduler)
    scheduler.loop.add_callback(scheduler.scheduler.http_server.stop)
    address = str(scheduler.scheduler_address)
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", address]
    command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--memory-limit=0"]
    command += ["--host=127.0.0.1", f"--dashboard-address={_ANY_LOOPBACK_PORT}"]
    command += ["--protocol=tls", f"--preload={_STOP_WEB_SERVER}"]
    keys = {
        "CA_FILE": security.tls_ca_file,
        "WORKER__CERT": security.tls_worker_cert,
        "WORKER__KEY": security.tls_worker_key,
    }
    environment = os.environ | {f"DASK_DISTRIBUTED__COMM__TLS__{n}": key for n, key in keys.items()}
    for _ in range(count):
        worker = Child(
            [*command, f"--death-timeout={CONNECT_SECONDS}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
        )
        opened.enter_context(worker)
    return address


def _close_quietly(connection: Client | LocalCluster) -> None:
    with suppress(OSError):
        connection.close(timeout=3)
