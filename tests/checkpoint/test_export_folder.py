"""An export replaces only what an export wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import shardwise as sw
from shardwise.checkpoint.safetensors import write_tensors
from shardwise.checkpoint.tensors import TensorMeta
from tests.checkpoint.legs import assert_same
from tests.checkpoint.test_export import command, files_in
from tests.checkpoint.test_export_keys import llama, tensors_in
from tests.crew import on


def filled(value, model=None):
    model = model or nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def export(model, folder, overwrite=False, **options):
    with sw.distribute(model, **options) as run:
        run.export(folder, True) if overwrite else run.export(folder)


def save(model, folder, **options):
    with sw.distribute(model, **options) as run:
        run.save(folder)
    return folder


def values_in(folder):
    return {value for tensor in tensors_in(folder).values() for value in tensor.unique().tolist()}


@on(["shm"], [2])
def test_another_models_files_stay_and_every_rank_names_both_folders(crew, tmp_path):
    folder = tmp_path / "model"
    llama().save_pretrained(folder, max_shard_size="4KB")
    before = files_in(folder)

    def script(_):
        with sw.distribute(filled(1)) as run:
            with pytest.raises(sw.CheckpointError) as caught:
                run.export(folder)
            run.save(tmp_path / "ckpt")
            return str(caught.value)

    first, second = crew.run(script)

    assert first == second
    assert all(part in first for part in (f"{folder},", f"{folder}-new ", "overwrite=True"))
    result = command(tmp_path / "ckpt", folder)
    assert (result.exit_code, f"{folder}-new-2 " in result.output) == (1, True)
    assert files_in(folder) == before
    assert values_in(tmp_path / "model-new") == values_in(tmp_path / "model-new-2") == {1}

    assert command(tmp_path / "ckpt", folder, "--overwrite").exit_code == 0
    assert values_in(folder) == {1}
    assert files_in(folder).keys() == {"model.safetensors", "config.json", "generation_config.json"}


def saved_over(folder):
    llama().save_pretrained(folder)


def saved_with_its_metadata(folder):
    with safe_open(path := folder / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    save_file({key: tensor + 1 for key, tensor in load_file(path).items()}, path, metadata)


def patched_in_place(folder):
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edited(name):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"mine": 1}))

    return edit


def linked(folder):
    """As in the Hub's cache."""
    (blobs := folder.with_name("blobs")).mkdir()
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(blobs / path.name))


def adding(name):
    return lambda folder: (folder / name).write_text("mine")


CHANGES = {
    **{each.__name__: each for each in (saved_over, saved_with_its_metadata, patched_in_place, linked)},
    **{name: edited(name) for name in ("config.json", "generation_config.json")},
    **{
        name: adding(name)
        for name in (
            *("pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "model.safetensors.index.json"),
            *("adapter_model.bin", "adapter_config.json", "diffusion_pytorch_model.safetensors"),
        )
    },
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_what_came_after_an_export_is_replaced_only_on_request(change, tmp_path):
    folder = tmp_path / "model"
    export(filled(1, llama()), folder)
    names = files_in(folder).keys()
    change(folder)
    before, blobs = files_in(folder), files_in(tmp_path / "blobs")

    with pytest.raises(sw.CheckpointError, match=r"which no export wrote.*model-new"):
        export(filled(2, llama()), folder)

    assert (files_in(folder), values_in(tmp_path / "model-new")) == (before, {2})
    export(filled(3, llama(rms_norm_eps=0.5)), folder, overwrite=True)
    assert (files_in(folder).keys(), values_in(folder)) == (names, {3})
    assert type(llama()).from_pretrained(folder).config.rms_norm_eps == 0.5
    assert files_in(tmp_path / "blobs") == blobs


def test_exports_replace_each_other_among_other_files(tmp_path):
    folder = tmp_path / "model"
    (folder / "checkpoint-5").mkdir(parents=True)
    mine = [
        "tokenizer.json",
        "training_args.bin",
        "optimizer.pt",
        "ema.bin",
        "checkpoint-5/model.safetensors",
    ]
    for name in mine:
        (folder / name).write_text("mine")
    models = [llama(), llama(rms_norm_eps=0.5), filled(0), llama(), llama()]

    for value, (model, size) in enumerate(zip(models, ["1G", "2K", "300", "4K", "1G"], strict=True)):
        source = save(filled(value, model), tmp_path / f"ckpt{value}")
        for output in (folder, tmp_path / f"fresh{value}"):
            assert command(source, output, "--max-shard-size", size).exit_code == 0
        assert files_in(folder) == files_in(output) | dict.fromkeys(mine, b"mine")


def test_a_configuration_that_says_the_same_is_no_obstacle(tmp_path):
    llama().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    config = json.loads((tmp_path / "config.json").read_text()) | {"transformers_version": "5.0.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    export(filled(1, llama()), tmp_path)

    assert values_in(tmp_path) == {1}


def test_a_plain_models_folder_may_have_a_configuration_of_its_own(tmp_path):
    (tmp_path / "config.json").write_text("mine")

    for value in range(2):
        export(filled(value), tmp_path)

    assert (values_in(tmp_path), (tmp_path / "config.json").read_text()) == ({1}, "mine")


def test_an_export_of_the_first_release_is_replaced(tmp_path):
    places = {f"part{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    for key, name in places.items():  # It wrote no checksums.
        write_tensors(tmp_path / name, {key: TensorMeta(torch.float32, (2,))}, [torch.zeros(2)])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    export(filled(1), tmp_path)

    assert (files_in(tmp_path).keys(), values_in(tmp_path)) == ({"model.safetensors"}, {1})


@pytest.mark.parametrize("given", ["model", "model/model.safetensors", "link", "from_pretrained"])
def test_the_weights_that_a_run_started_from_stay_even_if_an_export_wrote_them(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "model"
    export(filled(1, llama()), folder)
    Path("link").symlink_to("model")
    before, is_loaded = files_in(folder), given == "from_pretrained"
    model = type(llama()).from_pretrained("model") if is_loaded else llama()

    with sw.distribute(model, weights=None if is_loaded else given) as run:
        monkeypatch.chdir(tmp_path.parent)
        filled(2, model)
        run.save(tmp_path / "ckpt")
        with pytest.raises(sw.CheckpointError, match=r"this run started from.*model-new"):
            run.export(folder)
    with sw.distribute(llama()) as run:
        run.load(tmp_path / "ckpt")
        with pytest.raises(sw.CheckpointError, match="this run started from"):
            run.export(folder)
    assert command(tmp_path / "ckpt", folder).exit_code == 1

    assert (files_in(folder), values_in(tmp_path / "model-new")) == (before, {2})
    assert command(tmp_path / "ckpt", folder, "--overwrite").exit_code == 0
    assert values_in(folder) == {2}


def test_a_folder_that_gave_only_a_configuration_or_another_file_takes_the_export(tmp_path):
    export(filled(1, llama()), tmp_path)
    hf_class = type(llama())
    export(filled(2, hf_class(hf_class.config_class.from_pretrained(tmp_path))), tmp_path)
    (tmp_path / "model.safetensors").rename(start := tmp_path / "start.safetensors")

    export(llama(), tmp_path, weights=start)

    assert_same(load_file(tmp_path / "model.safetensors"), load_file(start))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(sw.CheckpointError, match="this run started from"):  # A rerun would find ours.
        export(llama(), tmp_path, weights=tmp_path)


@pytest.mark.parametrize(
    ("name", "beside"),
    [("file", "out/file-new-2"), ("file/model", "model-new"), ("x" * 255, f"{'x' * 40}-new")],
    ids=["taken", "under a file", "too long"],
)
def test_an_export_finds_a_place_if_the_one_beside_is_of_no_use(name, beside, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out/file-new").mkdir(parents=True)
    for each in ("file", "x" * 255):
        (tmp_path / "out" / each).write_text("mine")
    before = files_in(tmp_path / "out")

    with pytest.raises(sw.CheckpointError, match=f"Cannot export to .*{name}, .* is in {tmp_path / beside} "):
        export(filled(1), tmp_path / "out" / name, overwrite=True)

    assert values_in(tmp_path / beside) == {1}
    assert files_in(tmp_path / "out").items() >= before.items()


def test_overwrite_must_be_true_or_false(tmp_path):
    with sw.distribute(filled(1)) as run, pytest.raises(sw.UsageError, match="True or False"):
        run.export(tmp_path, "no")


@on(["shm"], [2])
def test_a_full_disk_is_every_ranks_error_and_leaves_the_earlier_export(crew, tmp_path):
    def script(_):
        import resource

        with sw.distribute(filled(1)) as run:
            run.export(tmp_path)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with sw.distribute(filled(2, nn.Sequential(nn.Linear(99, 99), nn.Linear(9, 9)))) as run:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                with pytest.raises(sw.CheckpointError, match="File too large"):
                    run.export(tmp_path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    crew.run(script)

    assert (os.listdir(tmp_path), values_in(tmp_path)) == (["model.safetensors"], {1})


@on(["shm"], [2])
def test_two_exports_at_once_take_turns(crew, tmp_path):
    sources = [save(filled(value), tmp_path / f"ckpt{value}") for value in range(2)]
    folder = tmp_path / "model"

    def job(comm):
        for _ in range(10):
            comm.barrier()
            result = command(sources[comm.rank], folder, "--max-shard-size", ["300", "600"][comm.rank])
            assert result.exit_code == 0, result.output
            comm.barrier()
            places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
            assert set(os.listdir(folder)) == {*places.values(), "model.safetensors.index.json"}
            assert len(values_in(folder)) == 1

    crew.run(job)


CRASHES = """
import itertools, os, shutil, sys
from pathlib import Path
import torch.distributed.checkpoint
from shardwise.checkpoint.export import export_checkpoint

source, earlier = map(Path, sys.argv[1:])
export_checkpoint(source, earlier.with_name("whole"), 4096)
for last in itertools.count():
    folder = shutil.copytree(earlier, earlier.with_name(f"crash-{last}"))
    if not os.fork():
        changes = itertools.count()

        def crash(event, _):
            if event in ("os.rename", "os.remove", "os.mkdir") and next(changes) == last:
                os._exit(9)

        sys.addaudithook(crash)
        export_checkpoint(source, folder, 4096)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != 9:
        break
"""


@pytest.mark.slow
def test_a_crash_at_any_point_mixes_no_exports_and_hinders_no_later_one(tmp_path):
    models = [llama(), llama(rms_norm_eps=0.5), llama(rms_norm_eps=0.25)]
    old, new, last = (
        save(filled(value, model), tmp_path / f"ckpt{value}") for value, model in enumerate(models)
    )
    command(old, tmp_path / "earlier", "--max-shard-size", "4K")
    command(last, tmp_path / "last")

    subprocess.run([sys.executable, "-c", CRASHES, new, tmp_path / "earlier"], check=True, timeout=120)

    wholes, folders = (
        [files_in(tmp_path / name) for name in ("earlier", "whole")],
        list(tmp_path.glob("crash-*")),
    )
    assert len(folders) > 8
    for folder in folders:
        visible = {name: data for name, data in files_in(folder).items() if not name.startswith(".")}
        assert visible in wholes or "model.safetensors.index.json" not in visible
        assert command(last, folder).exit_code == 0
        assert files_in(folder) == files_in(tmp_path / "last")
