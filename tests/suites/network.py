"""Machines on a switch of their own, as network namespaces that reach nothing else."""

import contextlib
import ctypes
import os
import socket
import threading
import uuid

from conftest import run


@contextlib.contextmanager
def namespace():
    name = f"dewar-{uuid.uuid4().hex[:12]}"
    run("ip", "netns", "add", name)
    try:
        run("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        for process in run("ip", "netns", "pids", name).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(process), 9)
        run("ip", "netns", "delete", name)


@contextlib.contextmanager
def inside(name):
    """Sockets that this thread opens meanwhile belong to that namespace."""
    enter = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name}") as there:
        assert enter(there.fileno(), 0) == 0
        try:
            yield
        finally:
            assert enter(home.fileno(), 0) == 0


class Switch:
    def __init__(self, stack):
        self.stack, self.name, self.count = stack, stack.enter_context(namespace()), 0
        self.ip(self.name, "link add switch type bridge mcast_snooping 0")
        self.ip(self.name, "link set switch addrgenmode none")
        self.ip(self.name, "link set switch up")

    @staticmethod
    def ip(name, command):
        run("ip", "-n", name, *command.split())

    def plug(self):
        """A new machine's namespace, address and port. It has no IPv6, of which the system itself would chatter."""
        self.count += 1
        name, address, port = self.stack.enter_context(namespace()), f"192.0.2.{self.count}", f"port{self.count}"
        self.ip(self.name, f"link add {port} type veth peer name cable netns {name}")
        for where, link in [(self.name, port), (name, "cable")]:
            self.ip(where, f"link set {link} addrgenmode none")
            self.ip(where, f"link set {link} up")
        self.ip(self.name, f"link set {port} master switch")
        self.ip(name, f"address add {address}/24 dev cable")
        self.ip(name, "route add default via 192.0.2.254")
        return name, address, port

    @contextlib.contextmanager
    def capture(self, port):
        """Every frame that the machine on `port` sends."""
        with inside(self.name):
            tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
            tap.bind((port, 0))
        tap.settimeout(0.2)
        frames, done = [], threading.Event()

        def listen():
            while True:
                try:
                    frame, (_, _, kind, _, _) = tap.recvfrom(1 << 17)
                except TimeoutError:
                    if done.is_set():
                        return
                    continue
                if kind != socket.PACKET_OUTGOING:
                    frames.append(frame)

        listener = threading.Thread(target=listen)
        listener.start()
        try:
            yield frames
        finally:
            done.set()
            listener.join()
            tap.close()
