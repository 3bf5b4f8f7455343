"""direct.py SCENARIO ARGUMENT...: uses sockets with no regard for any proxy, and prints what came."""

import ctypes
import errno
import http.client
import os
import select
import signal
import socket
import ssl
import struct
import subprocess
import sys
import threading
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
        assert polling.connect_ex((host, 80)) in (0, errno.EALREADY, errno.EISCONN)
        select.select([], [polling], [])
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


def hold_many(host, port):
    """Holds 40 connections at once, and counts those that echo."""
    held = [socket.create_connection((host, int(port))) for _ in range(40)]
    for connection in held:
        connection.sendall(b"\0")
    print(sum(connection.recv(1) == b"\0" for connection in held))


def from_address(source, host, port):
    """Prints the server's greeting to a socket that is bound to `source`."""
    print(socket.create_connection((host, int(port)), source_address=(source, 0)).recv(99).decode())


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
    print(exchange(socket.create_connection(("127.0.0.1", 80))))


def under_a_timer(host, port):
    """Counts the connections that work, of 600, while a signal comes every 10 ms."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    working = 0
    for number in range(600):
        with socket.socket() as connection:
            connection.settimeout(30 if number % 2 else None)
            connection.connect((host, int(port)))
            working += exchange(connection) == "403"
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(working)


def under_a_restarted_timer():
    """Says whether it is traced, after it has started a timer that fires once."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with open("/proc/self/status") as status:
        print("TracerPid:\t0\n" not in status.read())
    signal.setitimer(signal.ITIMER_REAL, 0)


def send_and_exit(host, port):
    """Sends until every buffer on the way is full, and writes the count to the file `sent`."""
    count = 0
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        while select.select([], [connection], [], 0.5)[1]:
            count += connection.send(bytes(65536))
    with open("sent", "w") as file:
        file.write(str(count))


def stopped_and_interrupted():
    """Has a child with a fast timer stop itself, and then end a `connect` that hangs."""
    if child := os.fork():
        print("stopped", os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]), flush=True)
        os.kill(child, signal.SIGCONT)
        os.waitpid(child, 0)
        return
    # A listener whose queue is full answers no further SYN.
    full = socket.create_server(("127.0.0.1", 0), backlog=0)
    _queued = socket.create_connection(full.getsockname())
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    os.kill(os.getpid(), signal.SIGSTOP)
    hanging = socket.socket()

    def give_up(*_):
        if hanging.getsockname()[1]:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            raise OSError(errno.ETIMEDOUT, "")

    def connect():
        signal.signal(signal.SIGALRM, give_up)
        hanging.connect(full.getsockname())

    start = time.monotonic()
    report("connect", connect)
    # The kernel's own timeout is two minutes.
    assert time.monotonic() - start < 60


def talk(*conversations):
    """For each HOST:PORT:WORDS, sends the words, and prints the first line of the answer."""
    for conversation in conversations:
        host, port, words = conversation.split(":", 2)
        try:
            with socket.create_connection((host, int(port)), timeout=30) as connection:
                connection.sendall(words.encode())
                print(connection.makefile().readline().strip())
        except OSError as error:
            print(errno.errorcode[error.errno])


def check_ports(*checks):
    """For each HOST:PORT, connects and sends nothing."""
    for check in checks:
        host, _, port = check.partition(":")
        try:
            socket.create_connection((host, int(port)), timeout=3).close()
            print("open", flush=True)
        except OSError as error:
            print(type(error).__name__, flush=True)


def wait_for_port(host, state):
    """Checks port 80 until it is "open" or "closed". A file shows that its first check failed."""
    for tries in range(600):
        with socket.socket() as connection:
            if (connection.connect_ex((host, 80)) == 0) == (state == "open"):
                print(state)
                return
        if tries == 0:
            open(f"not-{state}", "w").close()
        time.sleep(0.05)


def send_after_end(host, port):
    with socket.create_connection((host, int(port))) as connection:
        assert connection.recv(1) == b""
        connection.sendall(b"PING")


def peer(host, port):
    print(*socket.create_connection((host, int(port))).getpeername())


def tls(port, *offers):
    """For each offer of ALPN, says whether the certificate for shop.test is the site's own."""
    for offer in offers:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations("sites.pem")
        if offer:
            context.set_alpn_protocols([offer])
        with socket.create_connection(("127.0.0.1", int(port))) as connection:
            try:
                context.wrap_socket(connection, server_hostname="shop.test").close()
                print("the site's")
            except ssl.SSLCertVerificationError:
                print("another")


def own_server(host):
    """Talks HTTP to a server of its own, as a script does to its browser's driver."""
    server = socket.create_server((host, 0))

    def answer():
        connection, _ = server.accept()
        connection.recv(1000)
        connection.sendall(b"HTTP/1.0 204 No Content\r\n\r\n")

    threading.Thread(target=answer).start()
    print(exchange(socket.create_connection(server.getsockname())))


def polled_before_connecting():
    """Puts its socket in an epoll set before it connects, as nginx and Boost.Asio do."""
    connection = socket.socket()
    poller = select.epoll()
    poller.register(connection, select.EPOLLIN)
    connection.connect(("127.0.0.1", 80))
    connection.sendall(b"GET /private HTTP/1.1\r\nHost: shop.test\r\n\r\n")
    assert poller.poll(30)
    print(exchange(connection, b""))


def stay_connected(host, port):
    """Keeps two connections and a UDP socket open for long enough to be noticed."""
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.connect((host, 443))
    with socket.create_connection((host, port)), socket.create_connection((host, port)):
        time.sleep(5)


def when_told(*urls):
    """Gets the URLs once the file `go` exists."""
    deadline = time.monotonic() + 60
    while not os.path.exists("go") and time.monotonic() < deadline:
        time.sleep(0.01)
    fetch(*urls)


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
