import dataclasses
import functools
import sys

import pytest
import torch

import shardwise as sw
from shardwise.cli import bench
from shardwise.launch.mpirun import mpirun_command
from shardwise.tools.bench import measure as patterns
from shardwise.tools.bench.measure import BY_NAME, measure
from shardwise.tools.bench.sweep import COLLECTIVES, Sweep
from tests.cli.commands import SHARDWISE, assert_refused, execute, shardwise
from tests.launch.jobs import needs_mpi


def sweep_of(flags):
    values = bench.make_context("bench", flags.split()).params
    return Sweep.from_flags(**{name: values[name] for name in values.keys() - {"ranks", "backend"}})


def rows_of(name, flags, ranks):
    sweep = sweep_of(f"-n 1 -w 0 {flags}")
    return sw.spawn(lambda comm: list(measure(comm, sweep, name)), ranks, "threads")[0]


def table_of(result):
    return [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]


@pytest.mark.slow
def test_starts_its_own_ranks_and_prints_the_columns_of_nccl_tests():
    flags = "all -b 4K -e 4M -f 32 -n 2 -w 1 -g 2 --backend shm --alloc"
    result = shardwise("bench", *flags.split())
    assert result.returncode == 0, result.stderr
    assert "size count type redop root time algbw busbw #wrong" in " ".join(result.stdout.split())
    for name in COLLECTIVES:
        assert result.stdout.count(f"# {name}: backend shm, ranks 2, hosts 1\n# comm.alloc tensors") == 1
    table = table_of(result)
    assert [row[0] for row in table] == ["4096", "131072", "4194304"] * len(COLLECTIVES)
    assert table[0][:5] == ["4096", "1024", "float", "sum", "-1"]
    for size, *_, microseconds, algbw, _, wrong in table:
        assert float(algbw) == pytest.approx(int(size) / float(microseconds) / 1e3, rel=0.02, abs=0.01)
        assert wrong == "0"


@pytest.mark.slow
@needs_mpi
def test_joins_the_job_of_mpirun():
    flags = "reduce_scatter -b 1K -e 1K -c 0 --backend mpi"
    result = execute(*mpirun_command(2, [*SHARDWISE, "bench", *flags.split()], {}))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("backend mpi, ranks 2") == 1
    [row] = table_of(result)
    assert (row[0], row[1], row[-1]) == ("1024", "128", "N/A")


@pytest.mark.slow
def test_one_wrong_element_on_one_rank_fails_the_command(tmp_path):
    (tmp_path / "faulty.py").write_text("""if True:
        import dataclasses
        from shardwise.cli import main
        from shardwise.tools.bench.measure import BY_NAME

        def all_reduce(case):
            case.comm.all_reduce(case.input)
            if case.comm.rank == 1 and case.count > 1000:
                case.input[-1] += 1

        BY_NAME["all_reduce"] = dataclasses.replace(BY_NAME["all_reduce"], call=all_reduce)
        main()
    """)
    command = "run -n 2 --backend threads faulty.py bench -b 8 -e 8M -f 1024 -n 1 -w 0"
    result = shardwise(*command.split(), cwd=tmp_path)
    assert_refused(result, "2 elements came out wrong", status=1)
    assert [row[-1] for row in table_of(result)] == ["0", "1", "1"]
    assert "2 FAILED" in result.stdout


@pytest.mark.parametrize("name", COLLECTIVES)
def test_right_results_pass_with_the_formulas_of_nccl_tests(name):
    factor = {"all_reduce": 4 / 3, "broadcast": 1, "reduce": 1, "sendrecv": 1}.get(name, 2 / 3)
    pieces = 3 if factor == 2 / 3 else 1
    rows = rows_of(name, "-b 1 -e 1000 -f 1000 -o all -r all -c 2", ranks=3)
    assert {(row.size, row.count) for row in rows} == {(0, 0), (250 // pieces * pieces * 4, 250 // pieces)}
    for row in rows:
        assert row.wrong == 0
        assert row.algbw == pytest.approx(row.size / row.seconds)
        assert row.busbw == pytest.approx(row.algbw * factor)


def test_every_type_and_op_passes():
    rows = rows_of("reduce_scatter", "-b 24K -e 24K -d all -o all", ranks=3)
    assert len({(row.datatype, row.op) for row in rows}) == 8 * 5
    assert not any(row.wrong for row in rows)


def does_nothing(call, case):
    pass


def misplaces(call, case):
    call(case)
    case.output.copy_(case.output.roll(256))


def takes_the_maximum(call, case):
    call(dataclasses.replace(case, op="max"))


def takes_another_root(call, case):
    call(dataclasses.replace(case, root=1))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, fault) for name in COLLECTIVES for fault in (does_nothing, misplaces)),
        *((name, takes_the_maximum) for name in COLLECTIVES if BY_NAME[name].reduces),
        *((name, takes_another_root) for name in COLLECTIVES if BY_NAME[name].rooted),
    ],
)
def test_the_check_catches(name, fault, monkeypatch):
    faulty = dataclasses.replace(BY_NAME[name], call=functools.partial(fault, BY_NAME[name].call))
    monkeypatch.setitem(BY_NAME, name, faulty)
    [row] = rows_of(name, "-b 4K -e 4K", ranks=2)
    assert row.wrong > 400


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize(("op", "combine"), [("sum", torch.add), ("prod", torch.mul)])
def test_the_patterns_stay_exact_on_many_ranks(dtype, op, combine):
    inputs = [patterns.input_cycle(rank, 300, op).to(dtype) for rank in range(300)]
    expected = patterns.reduced_cycle(300, op)
    assert torch.equal(functools.reduce(combine, inputs).long(), expected)
    assert expected.max() < patterns.POISON
    assert patterns.count_wrong(functools.reduce(combine, inputs[:-1]), expected, 0) > 0


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-b 8 -e 40", (8, 16, 32)),
        ("--minbytes 1k --maxbytes 1MiB --stepfactor 32", (1 << 10, 1 << 15, 1 << 20)),
        ("-b 1K -e 3K -i 1K", (1024, 2048, 3072)),
        ("-b 1KB -e 2KB", (1000, 2000)),
        ("-b 1M -e 2M -f 1", (1 << 20, 2 << 20)),
        ("-b 1.5G", (3 << 29,)),
        ("-e 4", (4,)),
    ],
)
def test_sizes(flags, sizes):
    assert sweep_of(flags).sizes == sizes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-e 1000T --backend gloo", "Keep -b and -e within"),
        ("-e 1G -i 1", "Use a larger -i"),
        ("-b 2M -e 1M", "above -e"),
        ("-b lots", "is not a size"),
        ("-b 0", "at least one byte"),
        ("-f 2 -i 8", "Give one of the two"),
        ("broadcast -g 2 -r 2", "Use 0 to 1"),
        ("-r first", "is not a rank"),
        ("-g 1000000", "Ask for fewer"),
        ("allreduce", "is not one of"),
    ],
)
def test_mistakes_are_refused_before_any_rank_starts(flags, words):
    result = execute(sys.executable, "-X", "importtime", "-m", "shardwise", "bench", *flags.split())
    assert_refused(result, words)
    assert " torch\n" not in result.stderr
