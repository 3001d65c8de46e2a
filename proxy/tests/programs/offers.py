"""Makes offers by hand, or poses as rdmux. The arguments are a URL and the name of a function here."""

import ctypes
import fcntl
import os
import select
import socket
import struct
import sys

URL = sys.argv[1]
CONTROL = f"\0rdmux/{URL}"
PORT = int(URL.rsplit(":", 1)[1])


def connect():
    client = socket.create_connection(("127.0.0.1", PORT))
    client.sendall(b"PING\r\n")
    assert client.recv(7) == b"+PONG\r\n"
    return client


def call():
    control = socket.socket(socket.AF_UNIX)
    control.connect(CONTROL)
    return control


def other_end(client):
    """The inode of rdmux's end, which anyone in the network namespace can read."""
    ports = [f"{port:04X}" for port in (PORT, client.getsockname()[1])]
    with open("/proc/net/tcp") as table:
        rows = [line.split() for line in table]
    return next(int(row[9]) for row in rows if [it[-4:] for it in row[1:3]] == ports)


def segment():
    file = os.memfd_create("segment", os.MFD_ALLOW_SEALING)
    os.ftruncate(file, 4096 + (1 << 20))
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return file


def witness(held, control):
    """Python's own epoll cannot choose a registration's data."""
    epoll, inode = select.epoll(), os.fstat(control.fileno()).st_ino
    event = struct.pack("=IQ" if os.uname().machine == "x86_64" else "IQ", 0, inode)
    assert ctypes.CDLL(None).epoll_ctl(epoll.fileno(), 1, held.fileno(), event) == 0
    return epoll


def forge():
    victim, own = connect(), connect()

    def offer(name, version, proof):
        control = call()
        proofs = proof(control)
        files = [it.fileno() for it in proofs] + [segment()]
        socket.send_fds(
            control, [struct.pack("=cBQ", b"u", version, other_end(victim))], files
        )
        print(name, "is", "taken" if control.recv(256) == b"upgraded" else "refused")

    offer("no proof", 1, lambda _: [])
    offer("no proof", 2, lambda _: [])
    offer("another socket", 2, lambda _: [own])
    offer("another socket's witness", 2, lambda control: [witness(own, control)])
    offer("another call's witness", 2, lambda _: [witness(victim, own)])
    offer("the true witness", 2, lambda control: [witness(victim, control)])


def linger():
    """Passes sockets whose last close would block for an hour. rdmux is paused meanwhile, so that the close is its."""
    deaf = socket.create_server(("127.0.0.1", 0), backlog=256)
    deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    for _ in range(100):
        control = call()
        for part in (b"u\2" + bytes(8), b"more"):
            stuck = socket.create_connection(deaf.getsockname())
            stuck.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600)
            )
            stuck.send(bytes(1 << 16), socket.MSG_DONTWAIT)
            socket.send_fds(control, [part], [stuck.fileno()])
            stuck.close()
    print("passed", flush=True)
    sys.stdin.read()


def pose():
    """Says that an offer is taken, with the caller's own proof, and prints what it was given."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(CONTROL)
    listener.listen()
    print("listening", flush=True)
    caller = listener.accept()[0]
    files = socket.recv_fds(caller, 10, 8)[1]
    socket.send_fds(caller, [b"upgraded"], files[:1])
    print("given", *(os.readlink(f"/proc/self/fd/{it}") for it in files))


globals()[sys.argv[2]]()
