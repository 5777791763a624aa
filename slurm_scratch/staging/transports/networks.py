"""The addresses at which a node may be reached. Host names and reported link speeds are not used:
a host's name often leads to its slowest network, and virtual links report any speed or none."""

import collections
import fcntl
import fnmatch
import ipaddress
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slurm_scratch.errors import ScratchError

# Of one node's addresses, the most that are tried.
_MOST = 16

# See rtnetlink(7) and netdevice(7). psutil can do this, but takes longer to import than the relay to start.
_MESSAGE, _ADDRESS, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=BBBBI"), struct.Struct("=HH")
_RTM_NEWADDR, _RTM_GETADDR, _DUMP_REQUEST, _IFA_ADDRESS, _IFA_LOCAL = 20, 22, 0x301, 1, 2
_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40


class Address(NamedTuple):
    interface: str
    ip: str


class Endpoint(NamedTuple):
    interface: str
    ip: str
    port: int

    def __str__(self) -> str:
        return f"{self.ip} ({self.interface})"


def own_addresses() -> Iterator[Address]:
    """The addresses of this node's interfaces that are up."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        size = _MESSAGE.size + _ADDRESS.size
        kernel.send(_MESSAGE.pack(size, _RTM_GETADDR, _DUMP_REQUEST, 0, 0) + bytes(_ADDRESS.size))
        messages = b""
        while True:
            messages = messages or kernel.recv(1 << 16)
            length, kind, *_ = _MESSAGE.unpack_from(messages)
            if kind != _RTM_NEWADDR:
                return
            family, *_, index = _ADDRESS.unpack_from(messages, _MESSAGE.size)
            values, messages = dict(_attributes(messages[size:length])), messages[length:]
            try:
                name = socket.if_indextoname(index)
                answer = fcntl.ioctl(kernel, _SIOCGIFFLAGS, struct.pack("16s24x", name.encode()))
                ip = socket.inet_ntop(family, values.get(_IFA_LOCAL) or values[_IFA_ADDRESS])
            except (OSError, ValueError, KeyError):  # The interface has just gone, or is not for IP.
                continue
            if struct.unpack_from("16xH", answer)[0] & _IFF_RUNNING:
                yield Address(name, ip)


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        length, kind = _ATTRIBUTE.unpack_from(data)
        yield kind, data[_ATTRIBUTE.size : length]
        data = data[(length + 3) & ~3 :]


def usable(addresses: Sequence[Address], networks: Sequence[str]) -> list[Address]:
    """The addresses that the relay may listen on. `networks` is staging.network: interfaces, or subnets."""
    chosen = []
    for address in addresses:
        ip = ipaddress.ip_address(address.ip)
        if not ip.is_link_local and (_is_in(address, networks) if networks else not ip.is_loopback):
            chosen.append(address)
    if not chosen and networks:
        hint = "ask your admin to check staging.network in the config"
        raise ScratchError(f"no address is on {' or '.join(networks)}, which staging.network names", hint)
    chosen = chosen or [Address("lo", "127.0.0.1")]  # Several slurmd may share a host that has no network.
    # Two addresses of one link would each get half of it when they are compared with another.
    with_ipv4 = {address.interface for address in chosen if ":" not in address.ip}
    return [a for a in chosen if ":" not in a.ip or a.interface not in with_ipv4][:_MOST]


def _is_in(address: Address, networks: Sequence[str]) -> bool:
    return any(
        ipaddress.ip_address(address.ip) in ipaddress.ip_network(network)
        if "/" in network
        else fnmatch.fnmatchcase(address.interface, network)
        for network in networks
    )


def distinct(endpoints: Mapping[str, Sequence[Endpoint]]) -> dict[str, list[Endpoint]]:
    """Drop the addresses that several nodes have, such as docker0's. A node that would be left with none
    keeps them all, since it shares its host with the others."""
    holders = collections.Counter(ip for own in endpoints.values() for ip in {each.ip for each in own})
    return {
        node: [each for each in own if holders[each.ip] == 1] or [*own] for node, own in endpoints.items()
    }
