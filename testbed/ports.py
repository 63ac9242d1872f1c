import secrets
import socket


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def own_address():
    """An address on loopback that no other test has, for what listens on a worker's fixed ports."""
    return "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
