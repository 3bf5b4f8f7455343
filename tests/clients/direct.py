"""direct.py SCENARIO ARGUMENT...: uses sockets with no regard for any proxy, and prints what came."""

import ctypes
import errno
import http.client
import os
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

LIBC = ctypes.CDLL(None, use_errno=True)
# These numbers are the same on every architecture.
SYS_IO_URING_SETUP = 425
SYS_PIDFD_GETFD = 438
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38
TCP_FASTOPEN_CONNECT = 30
TCP_FASTOPEN_NO_COOKIE = 34


def get(url):
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=5)
    connection.request("GET", parts.path)
    response = connection.getresponse()
    return f"{response.read().decode()}\nstatus {response.status}"


def exchange(connection, request=b"GET /private HTTP/1.0\r\n\r\n"):
    """Sends a request over a connected socket, and returns the status of the response."""
    connection.sendall(request)
    return connection.makefile().readline().split()[1]


def report(name, action):
    """Prints the name of the error that `action` ends in, or else "ok"."""
    try:
        action()
        print(name, "ok")
    except OSError as error:
        print(name, errno.errorcode[error.errno])


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def pointer(buffer):
    return ctypes.addressof(buffer)


def fetch(*urls):
    for url in urls:
        print(get(url), flush=True)


def threads_and_children(url):
    """Gets the URL from 40 threads, a child with no proxy variables, and an orphan."""
    with ThreadPoolExecutor(40) as pool:
        print(*pool.map(get, [url] * 40), sep="\n", flush=True)
    subprocess.run([sys.executable, "-I", __file__, "fetch", url], env={}, check=True)
    done, held = os.pipe()
    if os.fork() == 0:
        parent = os.getpid()
        if os.fork() == 0:
            while os.getppid() == parent:
                time.sleep(0.01)
            fetch(url)
        os._exit(0)
    os.close(held)
    os.read(done, 1)


def every_kind_of_socket():
    for family, host in [
        (socket.AF_INET, "127.0.0.1"),
        (socket.AF_INET6, "::1"),
        (socket.AF_INET6, "::ffff:127.0.0.1"),
    ]:
        blocking = socket.socket(family)
        blocking.connect((host, 80))
        assert os.get_blocking(blocking.fileno())

        polling = socket.socket(family)
        polling.setblocking(False)
        assert polling.connect_ex((host, 80)) == errno.EINPROGRESS
        assert polling.connect_ex((host, 80)) in (0, errno.EISCONN)
        assert not os.get_blocking(polling.fileno())
        polling.setblocking(True)

        bound = socket.socket(family)
        bound.bind((host, 0))
        bound.connect((host, 80))

        fast_open = socket.socket(family)
        fast_open.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1)
        fast_open.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, 1)
        fast_open.connect((host, 80))
        print(*map(exchange, [blocking, polling, bound, fast_open]))


def own_proxy():
    """Asks a proxy at port 8080 for a page, with a tunnel and without."""
    tunnel = http.client.HTTPSConnection("127.0.0.1", 8080)
    tunnel.set_tunnel("shop.test", 443)
    tunnel.request("GET", "/a")
    print(tunnel.getresponse().status)
    plain = socket.create_connection(("127.0.0.1", 8080))
    print(exchange(plain, b"GET http://shop.test:443/b HTTP/1.0\r\n\r\n"))


def read_to_end():
    connection = socket.create_connection(("127.0.0.1", 80))
    connection.sendall(b"GET /a HTTP/1.0\r\n\r\n")
    report("read", connection.makefile("rb").read)


def too_many():
    """Counts the connections that it may hold, then closes them and connects again."""
    held = [socket.socket() for _ in range(40)]
    print(sum(connection.connect_ex(("127.0.0.1", 80)) == 0 for connection in held))
    held.clear()
    again = socket.socket()
    while again.connect_ex(("127.0.0.1", 80)) == errno.ECONNREFUSED:
        time.sleep(0.01)
    print(exchange(again))


def sendmmsg(udp, ports):
    """Sends an empty datagram to each port on loopback, in one call."""
    family = struct.pack("H", socket.AF_INET)
    names = [
        ctypes.create_string_buffer(family + struct.pack("!H4B", port, 127, 0, 0, 1), 16)
        for port in ports
    ]
    messages = b"".join(struct.pack("PI52x", pointer(name), 16) for name in names)
    checked(LIBC.sendmmsg(udp.fileno(), ctypes.create_string_buffer(messages), len(ports), 0))


def datagrams(port):
    """Sends to the port in each of the four ways, and counts what arrives."""
    address = ("127.0.0.1", int(port))
    server, udp, connected = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(3))
    server.bind(address)
    report("sendto", lambda: udp.sendto(b"x", address))
    report("sendmsg", lambda: udp.sendmsg([b"x"], [], 0, address))
    report("sendmmsg", lambda: sendmmsg(udp, [9, int(port)]))
    connected.connect(address)
    print("own address", connected.getsockname()[0])
    report("send", lambda: connected.send(b"x"))
    server.settimeout(1)
    arrived = 0
    try:
        while arrived < 4:
            server.recv(1)
            arrived += 1
    except TimeoutError:
        pass
    print("arrived", arrived)


def without_connect():
    request = b"GET /private HTTP/1.0\r\n\r\n"
    address = ("127.0.0.1", 80)
    report("sendto", lambda: socket.socket().sendto(request, socket.MSG_FASTOPEN, address))
    report("sendmsg", lambda: socket.socket().sendmsg([request], [], socket.MSG_FASTOPEN, address))
    parameters = ctypes.create_string_buffer(120)
    report("io_uring", lambda: checked(LIBC.syscall(SYS_IO_URING_SETUP, 1, parameters)))


def hidden():
    """Hides its memory from other processes, as a sandboxed browser does."""
    checked(LIBC.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))
    ours, _theirs = socket.socketpair()
    report("sendmsg", lambda: ours.sendmsg([b"x"]))
    report("connect", lambda: socket.socket().connect(("127.0.0.1", 80)))


def outlive():
    """Leaves a process behind, which connects once the file `go` exists."""
    if os.fork() == 0:
        deadline = time.monotonic() + 60
        while not os.path.exists("go") and time.monotonic() < deadline:
            time.sleep(0.01)
        report("connect", lambda: socket.socket().connect(("127.0.0.1", 80)))


def as_in_docker(*command):
    """Runs the command with pidfd_getfd refused, as under Docker's default seccomp profile."""
    load_number = (0x20, 0, 0, 0)
    skip_unless_getfd = (0x15, 0, 1, SYS_PIDFD_GETFD)
    refuse = (0x06, 0, 0, 0x50000 | errno.EPERM)
    allow = (0x06, 0, 0, 0x7FFF0000)
    steps = [load_number, skip_unless_getfd, refuse, allow]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    checked(LIBC.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    checked(LIBC.prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(steps), pointer(program)), 0, 0))
    os.execv(command[0], command)


globals()[sys.argv[1]](*sys.argv[2:])
