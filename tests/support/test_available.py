import pytest

from lastuse.support.available import free_bytes, local_ranks

MACHINE = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 4000 kB\n"}
SECOND = {"memory.current": "700\n", "memory.stat": "anon 400\ninactive_file 200\nactive_file 100\n"}
FIRST = {"memory.usage_in_bytes": "700\n", "memory.stat": "total_inactive_file 300\n"}


def group(folder, files):
    return {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 4000 << 10),
        ("0::/\n", group(".", SECOND | {"memory.max": "max\n"}), 4000 << 10),
        ("0::/\n", group(".", SECOND | {"memory.max": "1000\n"}), 600),
        (
            "0::/a/b\n",
            group("a", SECOND | {"memory.high": "900\n"}) | group("a/b", {"memory.max": "max"}),
            500,
        ),
        ("0::/the/hosts/path\n", group(".", SECOND | {"memory.max": "1000\n"}), 600),
        ("3:cpu:/x\n2:memory:/x\n", group("memory/x", FIRST | {"memory.limit_in_bytes": "1000\n"}), 600),
        (
            "9:memory:/task/container\n",
            group("memory", FIRST | {"memory.limit_in_bytes": f"{1 << 62}\n"})
            | group("memory", {"memory.stat": "hierarchical_memory_limit 900\ntotal_inactive_file 300\n"}),
            500,
        ),
    ],
)
def test_the_tightest_limit_counts_less_what_cannot_be_taken_back(tmp_path, membership, files, expected):
    for name, text in (MACHINE | files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_NTASKS_PER_NODE": "1"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"LOCAL_WORLD_SIZE": "many"}, 1),
        ({"LOCAL_WORLD_SIZE": "0"}, 1),
    ],
)
def test_a_launcher_says_how_many_ranks_share_the_machine(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert local_ranks() == expected
