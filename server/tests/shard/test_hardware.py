import pytest

from text_generation_server.ranks import Ranks
from text_generation_server.shard import hardware


@pytest.mark.parametrize(
    ("ranks", "asked", "threads"),
    [
        (Ranks(), "", 12),
        (Ranks(size=5), "", 2),
        (Ranks(size=8, hosts=2), "", 3),
        (Ranks(size=16), "", 1),
        (Ranks(size=2), "20", 20),
        (Ranks(size=2), "4,2", 4),
    ],
)
def test_a_hosts_cores_are_divided_among_its_shards_unless_a_number_is_asked_for(monkeypatch, ranks, asked, threads):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 12)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert hardware.thread_count(ranks) == threads
