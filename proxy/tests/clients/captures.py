"""Writes synthetic captures into the current folder, with Scapy, which shares no code with the analyser."""

import struct

from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III, ERSPAN_PlatformSpecific
from scapy.contrib.geneve import GENEVE
from scapy.contrib.mac_control import MACControlClassBasedFlowControl, MACControlPause
from scapy.contrib.roce import AETH, BTH, GRH, cnp
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE, CookedLinux, CookedLinuxV2, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN
from scapy.packet import Raw
from scapy.utils import PcapNgWriter, PcapWriter

SENDER, RECEIVER = 0, 1
CAPABLE, MARKED = 106, 107
EPOCH = 1_700_000_000


def send(psn, queue_pair=20, **bits):
    return BTH(opcode=4, dqpn=queue_pair, psn=psn % 2**24, icrc=0, **bits) / Raw(
        bytes(100)
    )


def answer(psn, syndrome=0x1F, **bits):
    return BTH(opcode=17, dqpn=10, psn=psn % 2**24, icrc=0, **bits) / AETH(
        syndrome=syndrome
    )


def notification(opcode=0x81):
    packet = cnp(10)
    packet.opcode, packet.icrc = opcode, 0
    return packet


def ether():
    return Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")


def ipv4(side, tos, transport):
    ends = IP(src=f"192.0.2.{side + 1}", dst=f"192.0.2.{2 - side}", tos=tos)
    return ends / UDP(sport=49152, dport=4791) / transport


def ipv6(side, tos, transport):
    ends = IPv6(src=f"2001:db8::{side + 1}", dst=f"2001:db8::{2 - side}", tc=tos)
    return ends / UDP(sport=49152, dport=4791) / Raw(bytes(transport))


def grh(side, transport):
    ends = {"sgid": 0xFE80 << 112 | side + 1, "dgid": 0xFE80 << 112 | 2 - side}
    return GRH(paylen=len(transport), nexthdr=0x1B, **ends) / Raw(bytes(transport))


def erf(kind, packet, extension=b""):
    body = extension + packet
    kind |= 0x80 if extension else 0
    lengths = struct.pack(">HHH", 16 + len(body), 0, len(packet))
    return Raw(struct.pack("<QBB", EPOCH << 32, kind, 4) + lengths + body)


def infiniband(side, transport, is_global=False):
    body = bytes(grh(side, transport) if is_global else transport)
    route = struct.pack(
        ">BBHHH", 0, 2 + is_global, 2 - side, 2 + len(body) // 4, side + 1
    )
    return route + body + bytes(2)


def write(name, timed, linktype=1, snap=None, **options):
    with PcapWriter(name, linktype=linktype, **options) as file:
        file.write_header(None)
        for micros, packet in timed:
            whole = bytes(packet)
            seconds, fraction = divmod(EPOCH * 10**6 + micros, 10**6)
            fraction *= 1000 if options.get("nano") else 1
            file.write_packet(whole[:snap], seconds, fraction, wirelen=len(whole))


def story(has_ecn):
    """One flow across the wrap of its sequence, with one of every event."""
    first = 2**24 - 2
    mark = (MARKED, send(first + 1)) if has_ecn else (CAPABLE, send(first + 1, fecn=1))
    events = [
        (SENDER, CAPABLE, send(first)),
        (RECEIVER, 0, answer(first)),
        (SENDER, *mark),
        (RECEIVER, 0, notification(0x81 if has_ecn else 0x80)),
        (SENDER, CAPABLE, send(first + 3)),
        (RECEIVER, 0, answer(first + 2, 0x60)),
        (SENDER, CAPABLE, send(first + 2)),
        (SENDER, CAPABLE, send(first + 3)),
        (RECEIVER, 0, answer(first + 3, 0x2C)),
        (SENDER, CAPABLE, send(first + 3)),
        (RECEIVER, 0, answer(first + 3, becn=1)),
    ]
    return [(100 * step, *event) for step, event in enumerate(events)]


def tell(name, wrap, has_ecn=True, **options):
    timed = [(at, wrap(*event)) for at, *event in story(has_ecn)]
    write(f"story-{name}", timed, **options)
    return timed


def roce(*event):
    return ether() / ipv4(*event)


plain = tell("plain.pcap", roce)
tell("nano-big-endian.pcap", roce, nano=True, endianness=">")
tell("zipped.pcap.gz", roce, gz=True)
tell("snapped.pcap", roce, snap=60)
tell("vlan-ipv6.pcap", lambda *event: ether() / Dot1Q(prio=3) / ipv6(*event))
tell("cooked.pcap", lambda *event: CookedLinux() / ipv4(*event), linktype=113)
tell("cooked2.pcap", lambda *event: CookedLinuxV2() / ipv4(*event), linktype=276)
tell("erf-ether.pcap", lambda *e: erf(2, bytes(2) + bytes(roce(*e))), linktype=197)
tell("v1.pcap", lambda side, _, bth: ether() / grh(side, bth), has_ecn=False)
outer = ether() / IP(src="198.51.100.1", dst="198.51.100.2")
vxlan = outer / UDP(sport=50000, dport=4789) / VXLAN(flags=8)
mirror = outer / GRE(seqnum_present=1, proto=0x88BE) / ERSPAN_II()
for name, tunnel in {
    "erspan1": outer / GRE(proto=0x88BE),
    "erspan2": mirror,
    "erspan3": outer
    / GRE(seqnum_present=1, proto=0x22EB)
    / ERSPAN_III(o=1)
    / ERSPAN_PlatformSpecific(),
    "gre-ipv6": ether()
    / IPv6(src="2001:db8::8", dst="2001:db8::9")
    / GRE(chksum_present=1, key_present=1, proto=0x6558),
    "vxlan": vxlan,
    "geneve": outer / UDP(sport=50000, dport=6081) / GENEVE(proto=0x6558),
    "mirrored-vxlan": mirror / vxlan,
}.items():
    tell(f"{name}.pcap", lambda *event, tunnel=tunnel: tunnel / roce(*event))
write(
    "dynamic",
    [
        (n, roce(SENDER, CAPABLE, BTH(opcode=0xC4, psn=n) / Raw(bytes(64))))
        for n in range(3)
    ],
)
for name, is_global, extension in [("ib", False, b""), ("ib-global", True, bytes(8))]:
    timed = [
        (at, erf(21, infiniband(side, transport, is_global), extension))
        for at, side, _, transport in story(has_ecn=False)
    ]
    write(f"story-{name}.pcap", timed, linktype=197)
with PcapNgWriter("story-next.pcapng") as file:
    for at, packet in plain:
        packet.time = EPOCH + at / 1e6
        file.write(packet)

# A flow is notified at 10 ms, falls to a quarter of its rate, and takes 10 ms to climb back.
timed, now, psn = [], 0.0, 0
while now < 30_000:
    tos = MARKED if 9_950 <= now < 10_000 else CAPABLE
    timed.append((int(now), roce(SENDER, tos, send(psn))))
    if psn % 64 == 0:
        timed.append((int(now) + 1, roce(RECEIVER, 0, answer(psn))))
    share = 1 if now < 10_000 else min(1, 0.25 + 0.75 * (now - 10_000) / 10_000)
    now, psn = now + 10 / share, psn + 1
timed.append((10_000, roce(RECEIVER, 0, notification())))
write("recovery.pcap", sorted(timed, key=lambda pair: pair[0]))

# Pauses of one flow's priority, a resume, and a pause of the whole link.
switch = Ether(src="02:00:00:00:00:09", dst="01:80:c2:00:00:01", type=0x8808)
pauses = [
    MACControlClassBasedFlowControl(c3_enabled=1, c3_pause_time=65535),
    MACControlClassBasedFlowControl(c3_enabled=1, c3_pause_time=100),
    MACControlClassBasedFlowControl(c3_enabled=1, c3_pause_time=0),
    MACControlPause(pause_time=5),
]
frames = [roce(SENDER, CAPABLE, send(0)), roce(SENDER, 0, send(0, 21))]
frames += [switch / pause for pause in pauses]
frames += [roce(SENDER, CAPABLE, send(1)), roce(SENDER, 0, send(1, 21))]
write("pauses.pcap", [(100 * step, frame) for step, frame in enumerate(frames)])


def grant(psn):
    message = struct.pack(">H14xQII", 3, 4096, 100, 0)
    return roce(RECEIVER, 0, BTH(opcode=4, dqpn=10, psn=psn, icrc=0) / Raw(message))


def fill(psn):
    header = BTH(opcode=11, dqpn=20, psn=psn, icrc=0)
    return roce(SENDER, 0, header / Raw(struct.pack(">QIII100x", 4096, 0, 100, 100)))


# A window is filled at 4 s and granted again at 6 s. The first grant is resent, long before.
stall = [
    (0, roce(SENDER, 0, send(0))),
    (10, roce(RECEIVER, 0, answer(0))),
    (20, grant(500)),
    (1_000_000, grant(500)),
    (4_000_000, fill(1)),
    (4_000_010, roce(RECEIVER, 0, answer(1))),
    (5_000_000, ether() / IP(src="192.0.2.1", dst="192.0.2.2") / TCP()),
    (6_000_000, grant(501)),
]
write("stall", stall)
write("stall-joined-late", stall[4:])
write("stall-unfinished", stall[:-1])
write("stall-clock-set", [(at + 10**7 * (at < 10), frame) for at, frame in stall])

# The last packet is sent again with no NAK: at once, or after a timeout.
for name, delay in [("early-timer", 3_000), ("timeout", 67_000)]:
    timed = [(0, roce(SENDER, 0, send(0))), (10, roce(RECEIVER, 0, answer(0)))]
    timed += [(10**6 + at, roce(SENDER, 0, send(1))) for at in (0, delay)]
    write(name, timed)

# Each packet passes two interfaces, and a queue between them holds it and marks it.
passages = [
    (100 * psn + delay, CookedLinuxV2(ifindex=index) / ipv4(SENDER, tos, send(psn)))
    for psn in range(10)
    for index, delay, tos in [(1, 0, CAPABLE), (2, 250, MARKED)]
]
write("forwarded", sorted(passages, key=lambda pair: pair[0]), linktype=276)

write("tcp-only", [(0, ether() / IP(src="192.0.2.1", dst="192.0.2.2") / TCP())])
write("too-short", plain, snap=48)
