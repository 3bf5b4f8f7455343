"""Runs cells in a real Jupyter kernel. Each fetch's path is /STAGE/CLIENT, for the test to judge."""

import os
import signal
import sys
import time
from urllib.request import urlopen

import psutil
from jupyter_client.manager import start_new_kernel

CLIENTS = """
import os, ssl, subprocess, sys, urllib.request
import aiohttp, httpx, requests, urllib3

def clients():
    session, deaf, pool = requests.Session(), requests.Session(), urllib3.PoolManager()
    deaf.trust_env, deaf.verify = False, "sites.pem"
    client, async_client, aio = httpx.Client(), httpx.AsyncClient(), aiohttp.ClientSession()
    retrying = httpx.Client(transport=httpx.HTTPTransport(retries=2))
    opener = urllib.request.build_opener()
    child = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).read()"
    async def by_aiohttp(url):
        await (await aio.get(url)).read()
    return {
        "requests": session.get, "deaf": deaf.get, "urllib3": lambda url: pool.request("GET", url),
        "httpx": client.get, "async-httpx": async_client.get, "aiohttp": by_aiohttp,
        "retrying": retrying.get, "opener": opener.open, "urlopen": urllib.request.urlopen,
        "child": lambda url: subprocess.run([sys.executable, "-c", child, url], check=True),
    }

async def fetch(stage, *sets):
    for each in sets:
        for name, get in each.items():
            result = get(f"{SITE}/{stage}/{name}")
            if hasattr(result, "__await__"):
                await result

def state():
    import http.client
    owners = [http.client.HTTPConnection, ssl.SSLContext, subprocess.Popen, aiohttp.ClientRequest,
              urllib3.connection.HTTPConnection]
    return (dict(os.environ), sys.path[:], sys.meta_path[:], [dict(vars(it)) for it in owners],
            aiohttp.client.DEFAULT_TIMEOUT, repr(aiohttp.ClientSession.__init__.__kwdefaults__))
"""

manager, kernel = start_new_kernel()


def cell(code, error=None, interrupts=False):
    """Returns what the cell displays."""
    shown = {}

    def take(message):
        shown.update(message["content"].get("data", {}))
        if interrupts and message["msg_type"] == "stream":
            manager.interrupt_kernel()

    reply = kernel.execute_interactive(code, timeout=50, output_hook=take, stop_on_error=False)
    raised = reply["content"].get("ename", "") + reply["content"].get("evalue", "")
    assert (error in raised) if error else not raised, (code, reply["content"])
    return shown


def proxies():
    """The processes of the kernel's runs."""
    children = psutil.Process(manager.provisioner.pid).children(recursive=True)
    return [it for it in children if it.status() != psutil.STATUS_ZOMBIE]


try:
    cell(f"SITE = {sys.argv[1]!r}\n{CLIENTS}")
    cell("import courtesy; old = clients(); await fetch('direct', old); before = state()")
    cell("courtesy.enable(delay='soon')", error="--delay")
    cell("courtesy.enable(dealy=1)", error="--dealy")
    cell("assert state() == before")

    cell(
        "pool = urllib3.PoolManager(); busy = pool.urlopen('GET', SITE + '/direct/busy', preload_content=False)"
    )
    cell("crawl = courtesy.enable(contact='bot@acme.test'); new = clients()")
    cell("busy.read(); assert pool.request('GET', SITE + '/private?id=7').status == 403")
    cell("await fetch('proxied', old, new)")
    cell("assert requests.get(SITE + '/private?id=7').status_code == 403")
    cell("assert crawl.lost() == [SITE + '/private?id=7'], crawl.lost()")
    cell("assert (crawl.summary()['got'], crawl.summary()['lost']) == (10, 1), crawl.summary()")
    assert urlopen(cell("crawl.dashboard_url")["text/plain"].strip("'")).status == 200
    table = cell("crawl")["text/html"]
    assert "<td>127.0.0.1</td>" in table and "?token=" in table and "lost 1" in table, table

    one_run = len(proxies())
    cell("assert courtesy.enable(contact='bot@acme.test') is crawl")
    cell("courtesy.enable(delay='soon')", error="--delay")
    cell("crawl = courtesy.enable(contact='bot@acme.test', max_wait='1m')")
    assert len(proxies()) == one_run > 0
    sleep = "import time; print('asleep', flush=True); time.sleep(40)"
    cell(sleep, error="KeyboardInterrupt", interrupts=True)
    cell("await fetch('proxied-again', old, new)")

    cell("crawl.close(); assert state() == before")
    assert proxies() == []
    cell("await fetch('direct-again', old, new); assert crawl.summary()['complete']")

    cell("courtesy.enable()")
    left = proxies()
    cell("import time\nif os.fork() == 0: time.sleep(45); os._exit(0)")
    forked = [it for it in proxies() if it not in left]
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while left and time.monotonic() < deadline:
        time.sleep(0.05)
        listed = psutil.process_iter(["status"])
        left = [it for it in listed if it in left and it.info["status"] != psutil.STATUS_ZOMBIE]
    for child in forked:
        child.kill()
    assert left == [] and len(forked) == 1
finally:
    kernel.stop_channels()
    manager.shutdown_kernel(now=True)
