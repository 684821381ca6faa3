"""Strangers on a host, against communicators of this test's own workers.

Each socket that is approached here is found among the descriptors of such a worker, and is on
loopback or in the abstract namespace. What a peer can do wrong is in tests/cpp/fuzz.
"""

import contextlib
import os
import socket
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.rank import MIB
from tests.python.harness.sockets import descriptors, loopback_address, own_sockets

NOBODY = 65534
BODY = 16  # Where a start-up record's own fields begin.
LABEL = struct.Struct("=Qq")  # Beside a rank's descriptors: the password and the rank.
DATAGRAM = struct.Struct("=16sIhh16x")  # The password, the kind, from and to.
QUESTION, ANSWER = 0, 1
# The rounds of start-up on one node, and where their records hold what is secret.
OFFERS, CARDS = 3, 6
OFFERED_PASSWORD = slice(BODY + 152, BODY + 160)
CARD_PASSWORD, CARD_PORT = slice(BODY, BODY + 16), slice(BODY + 16, BODY + 18)
KEY = slice(BODY + 256, BODY + 264)  # In libfabric's card.

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def start(rank, after_round=lambda number, records: None, **options):
    """A communicator and all its records. `after_round` may change them before they are used."""
    rounds = []

    def all_gather(mine):
        records = rank.gather(mine)
        if isinstance(mine, bytes):  # The package has rounds of its own.
            after_round(len(rounds), records)
            rounds.append(records)
        return records

    group = SimpleNamespace(
        Get_rank=lambda: rank.index, Get_size=lambda: rank.size, allgather=all_gather
    )
    return shuttle_ep.Communicator(group, heap_bytes=MIB, **options), rounds


def check_round(rank, comm):
    Layer(rank).round(ShuttleEnd(comm))


def fd_exchange_address():
    (name,) = [row[7] for row in own_sockets("unix") if row[-1].startswith("@shuttle-")]
    return name.replace("@", "\0")  # The kernel lists each zero byte as @.


def unix_socket():
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(5)
    return connection


@contextlib.contextmanager
def as_nobody():
    """A socket keeps the user that it had when it connected or began to listen."""
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def offer_false_memory(connection, password, rank):
    """As if from the next rank. Start-up fails if this is taken, since the file is empty."""
    with open(os.memfd_create("false")) as file:
        label = LABEL.pack(password, (rank.index + 1) % rank.size)
        socket.send_fds(connection, [label], [file.fileno()] * 2)


def offered_password(rank, records):
    return int.from_bytes(records[rank.index][OFFERED_PASSWORD], "little")


def assert_handed_nothing(connection):
    with contextlib.suppress(ConnectionResetError):
        assert socket.recv_fds(connection, LABEL.size, 2)[:2] == (b"", [])


def test_memory_has_no_name_and_no_socket_stays_open_to_ask_for_it(killable):
    killable.run(killable.take(2), look_for_names)


def shared_mappings():
    rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return {row[0]: row[5] for row in rows if row[1].endswith("s")}


def look_for_names(rank):
    mapped, held = shared_mappings(), descriptors()
    with start(rank)[0]:
        names = [name for span, name in shared_mappings().items() if span not in mapped]
        assert names == ["/memfd:shuttle (deleted)"] * 2 * rank.size, names
        (opened,) = [what for number, what in descriptors().items() if held.get(number) != what]
        assert [f"socket:[{row[9]}]" for row in own_sockets("udp")] == [opened], opened
        rank.gather()


@needs_root
def test_another_user_cannot_open_the_memory_through_proc(killable):
    killable.run(killable.take(2), pry_through_proc)


def pry_through_proc(rank):
    """Rank 1 stands for the stranger, while rank 0 still holds its descriptors."""

    def pry(number, _):
        if number != OFFERS:
            return
        files = [f"fd/{fd}" for fd, what in descriptors().items() if "memfd:shuttle" in what]
        files += [
            f"map_files/{span}" for span, name in shared_mappings().items() if "shuttle" in name
        ]
        assert len(files) == 4, files
        paths = rank.gather([f"/proc/{os.getpid()}/{file}" for file in [*files, "mem"]])[0]
        for path in paths if rank.index == 1 else []:
            assert os.path.lexists(path)
            with as_nobody(), pytest.raises(PermissionError):
                os.close(os.open(path, os.O_RDONLY))
        rank.gather()

    with start(rank, pry)[0] as comm:
        check_round(rank, comm)


@pytest.mark.parametrize(
    "stranger",
    ["silent", "garbage", "wrong password", pytest.param("other user", marks=needs_root)],
)
def test_a_stranger_at_start_up_is_not_heard_and_is_handed_nothing(killable, stranger):
    killable.run(killable.take(2), start_beside, stranger)


def start_beside(rank, stranger):
    def intrude(number, records):
        if number != OFFERS:
            return
        address, password = fd_exchange_address(), offered_password(rank, records)
        with as_nobody() if stranger == "other user" else contextlib.nullcontext():
            connection.connect(address)
        if stranger == "garbage":
            connection.send(bytes(range(256)) * 16)
        elif stranger != "silent":
            offer_false_memory(connection, password ^ (stranger == "wrong password"), rank)
        rank.gather()  # So the stranger comes before the peer.

    with unix_socket() as connection, start(rank, intrude)[0] as comm:
        assert_handed_nothing(connection)
        assert not any("memfd:false" in what for what in descriptors().values())
        check_round(rank, comm)


def test_the_same_offer_is_heard_from_the_user_who_has_the_password(killable):
    """Without this, the strangers above could fail for any other reason."""
    killable.run(killable.take(2), start_beside_an_insider)


def start_beside_an_insider(rank):
    def intrude(number, records):
        if number == OFFERS:
            connection.connect(fd_exchange_address())
            offer_false_memory(connection, offered_password(rank, records), rank)
            rank.gather()

    with unix_socket() as connection, raises("system", 0, "of memory that has 0"):
        start(rank, intrude)


@needs_root
def test_a_rank_sends_no_descriptor_to_a_socket_of_another_user(killable):
    killable.run(killable.take(2), start_with_a_false_listener)


def start_with_a_false_listener(rank):
    """Each rank is told that its peer listens where in fact another user does."""
    name = slice(OFFERED_PASSWORD.start - 8, OFFERED_PASSWORD.start)

    def mislead(number, records):
        if number != OFFERS:
            return
        false_name, peer = os.urandom(8), 1 - rank.index
        address = f"\0shuttle-{int.from_bytes(false_name, 'little')}"
        listener.bind(address.ljust(len(fd_exchange_address()), "\0"))
        with as_nobody():
            listener.listen()
        records[peer] = replaced(records[peer], name, false_name)

    with unix_socket() as listener:
        with raises("system", 0, "runs as another user"):
            start(rank, mislead)
        with listener.accept()[0] as connection:
            assert_handed_nothing(connection)


def replaced(record, field, value):
    return record[: field.start] + value + record[field.stop :]


def test_the_udp_socket_is_on_loopback_and_answers_only_its_own_password(killable):
    killable.run(killable.take(2), query_the_heartbeat)


def query_the_heartbeat(rank):
    """An answer goes to the port on the asker's card, so the peer's is given this test's."""
    peer = 1 - rank.index

    def redirect(number, records):
        if number == CARDS:
            port = line.getsockname()[1].to_bytes(2, "big")
            records[peer] = replaced(records[peer], CARD_PORT, port)

    other_job, other_rounds = start(rank)
    other_job.close()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as line:
        line.bind(("127.0.0.1", 0))
        comm, rounds = start(rank, redirect)
        (address,) = set(map(loopback_address, own_sockets("udp"))) - {line.getsockname()}
        password = rounds[CARDS][0][CARD_PASSWORD]
        question = DATAGRAM.pack(password, QUESTION, peer, rank.index)

        strays = [b"", question[:-1], question + b"\0", bytes(60000)]
        strays.append(other_rounds[CARDS][0][CARD_PASSWORD] + question[16:])
        for byte in range(16):
            strays.append(replaced(question, slice(byte, byte + 1), bytes([password[byte] ^ 1])))
        for datagram in [*strays, question]:
            line.sendto(datagram, address)

        line.settimeout(5)
        assert DATAGRAM.unpack(line.recv(100)) == (password, ANSWER, rank.index, peer)
        line.settimeout(0.2)
        with pytest.raises(TimeoutError):
            line.recv(100)
        rank.gather()
        with comm:
            check_round(rank, comm)


def test_two_jobs_that_start_at_once_on_one_host_keep_apart(killable):
    killable.run(killable.take(4), start_two_jobs)


def start_two_jobs(rank):
    """Their rounds go in step, and each job sees only its own half of the records."""
    job, index = divmod(rank.index, 2)
    half = SimpleNamespace(
        index=index,
        size=2,
        device=rank.device,
        gather=lambda mine: rank.gather(mine)[2 * job : 2 * job + 2],
    )
    comm, rounds = start(half)
    with comm:
        secrets = rounds[OFFERS][index][OFFERED_PASSWORD], rounds[CARDS][index][CARD_PASSWORD]
        for of_all_ranks in zip(*rank.gather(secrets), strict=True):
            assert len(set(of_all_ranks)) == rank.size
        Layer(half, seed=job).round(ShuttleEnd(comm))


def test_over_tcp_a_write_needs_a_key_that_no_other_job_has(killable):
    killable.run(killable.take(2), write_with_another_key)


def write_with_another_key(rank):
    with split_into_nodes(1):
        comm, rounds = start(rank)
        comm.close()
        (cards,) = [n for n, records in enumerate(rounds) if any(records[0][KEY])]
        old_keys = [record[KEY] for record in rounds[cards]]
        assert all(int.from_bytes(key, "little") >> 32 for key in old_keys), old_keys

        def use_old_key(number, records):
            if number == cards and rank.index == 0:
                records[1] = replaced(records[1], KEY, old_keys[1])

        with raises("system", 0, "there is no route to rank 1"):
            start(rank, use_old_key, timeout=1)


def test_over_tcp_stray_connections_disturb_no_call(killable):
    killable.run(killable.take(2), call_beside_stray_connections)


def call_beside_stray_connections(rank):
    listening = "0A"
    with split_into_nodes(1), start(rank)[0] as comm, contextlib.ExitStack() as strays:
        (listener,) = [row for row in own_sockets("tcp") if row[3] == listening]
        address = loopback_address(listener)
        socket.create_connection(address, 5).close()
        for words in (b"", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)) * 4):
            strays.enter_context(socket.create_connection(address, 5)).sendall(words)
        for _ in range(3):
            check_round(rank, comm)
        rank.gather()
