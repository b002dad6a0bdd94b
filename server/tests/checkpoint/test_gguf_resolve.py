"""Resolving `--model-id` to one GGUF model: on disk, on a fake Hub, and in the Hub's cache."""

import errno
import os

import pytest
from huggingface_hub import constants

from gguf_files import write_file
from text_generation_server.checkpoint.gguf.model import read_gguf
from text_generation_server.checkpoint.gguf.selection import list_models, select_by_tag, select_default
from text_generation_server.checkpoint.resolve import WeightsOverride, resolve
from text_generation_server.system.errors import StartupError

REPO = "acme/tiny-GGUF"
LISTING = [
    "README.md",
    "._m-Q2_K.gguf",
    ".cache/m-Q2_K.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "BF16/m-BF16-00001-of-00002.gguf",
    "IQ1_S/model.gguf",
    "UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00009.gguf",
    "m-F16.gguf",
    "m-IQ2XXS-imatrix.gguf",
    "m-MTP-Q6_K.gguf",
    "m-Q2_K.gguf",
    "m-Q2_K_L.gguf",
    "m-Q4_0.gguf",
    "m-Q4_0-pure.gguf",
    "m-Q8_0.gguf",
    "m-Q8_0.imatrix.gguf",
    "m.q5_k_m.GGUF",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
    "mtp-m-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_XL", "UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00009.gguf"),
        ("ud-q4_k_xl", "UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00009.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf"),
        ("F16", "m-F16.gguf"),
        ("Q2_K", "m-Q2_K.gguf"),
        ("Q8_0", "m-Q8_0.gguf"),
        ("Q5_K_M", "m.q5_k_m.GGUF"),
        ("Q6_K", "m-MTP-Q6_K.gguf"),
        ("IQ1_S", "IQ1_S/model.gguf"),
        ("IQ2XXS", "m-IQ2XXS-imatrix.gguf"),
        ("m-Q4_0", "m-Q4_0.gguf"),
        ("m-Q4_0.gguf", "m-Q4_0.gguf"),
        ("pure", "m-Q4_0-pure.gguf"),
    ],
)
def test_a_tag_chooses_one_model(tag, chosen):
    assert select_by_tag(REPO, list_models(LISTING), tag) == chosen


@pytest.mark.parametrize("tag", ["Q4_K", "F32", "Q._0", "("])
def test_an_unknown_tag_is_refused_with_the_choices(tag):
    with pytest.raises(StartupError, match=r"no GGUF model with the tag .* m-F16\.gguf, "):
        select_by_tag(REPO, list_models(LISTING), tag)


def test_an_ambiguous_tag_is_refused_with_the_choices():
    with pytest.raises(StartupError, match=r"'Q4_0' is ambiguous.*: m-Q4_0-pure\.gguf, m-Q4_0\.gguf$"):
        select_by_tag(REPO, list_models(LISTING), "Q4_0")


def test_a_model_that_is_both_whole_and_split_is_one_model():
    models = list_models(["m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf", "m-q4_k_m.gguf"])
    assert select_by_tag(REPO, models, "Q4_K_M") == select_default(REPO, models) == "m-q4_k_m.gguf"
    assert select_by_tag(REPO, models, "m-q4_k_m-00001-of-00002.gguf") == "m-q4_k_m-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["m-Q2_K.gguf", "m-Q8_0.gguf", "m-q4_k_m.gguf"], "m-q4_k_m.gguf"),
        (["m-Q2_K.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"),
        (["imatrix.gguf", "mmproj-Q8_0.gguf", "m-Q3_K.gguf", "m-Q2_K.gguf"], "m-Q2_K.gguf"),
        (["m-IQ2XXS-imatrix.gguf"], "m-IQ2XXS-imatrix.gguf"),
        (["m.gguf.part1of2", "m.gguf.part2of2", "m.gguf"], "m.gguf"),
    ],
)
def test_with_no_tag_the_default_is_that_of_llama_cpp(files, chosen):
    assert select_default(REPO, list_models(files)) == chosen


@pytest.mark.parametrize("name", ["model.gguf", "MODEL.GGUF", "sha256-0123", "a [b]* é:Q4.gguf", "mmproj-not.gguf"])
def test_a_file_is_a_model(tmp_path, monkeypatch, name):
    [path] = write_file(tmp_path / name)
    # What precedes a colon may be a folder too.
    (tmp_path / "a [b]* é").mkdir()
    monkeypatch.chdir(tmp_path)
    checkpoint, download = resolve(name, None)
    assert (checkpoint.name, checkpoint.path, download) == (name, path, None)
    assert checkpoint.weights == {name: path.stat().st_size}


@pytest.mark.parametrize("subfolder", [".", "Q8_0"])
def test_a_folder_is_its_one_model(tmp_path, subfolder):
    parts = write_file(tmp_path / subfolder / "model.gguf", tensors_per_part=1)
    for name in ("config.json", "mmproj-F16.gguf", "imatrix.gguf", f"._{parts[0].name}", "model.gguf.incomplete"):
        (tmp_path / name).write_text("{}")
    for model_id in (tmp_path, parts[2]):
        checkpoint, _ = resolve(str(model_id), None)
        assert checkpoint.path == parts[0]
        assert [checkpoint.folder / name for name in checkpoint.weights] == parts


def test_a_split_may_be_named_in_upper_case(tmp_path):
    parts = write_file(tmp_path / "m.gguf", tensors_per_part=2)
    parts = tuple(part.rename(part.with_name(part.name.upper())) for part in parts)
    assert resolve(str(tmp_path), None)[0].gguf.files == resolve(str(parts[1]), None)[0].gguf.files == parts


def test_the_files_are_named_from_the_folder_that_was_given(tmp_path):
    write_file(tmp_path / "Q8_0/model.gguf")
    write_file(tmp_path / "F16/model.gguf")
    assert list(resolve(f"{tmp_path}:Q8_0", None)[0].weights) == ["Q8_0/model.gguf"]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_link_may_lead_to_a_split_in_another_folder(tmp_path, is_absolute):
    parts = write_file(tmp_path / "store/m.gguf", tensors_per_part=2)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/latest.gguf").symlink_to(parts[1] if is_absolute else f"../store/{parts[1].name}")
    checkpoint, _ = resolve(str(tmp_path / "links"), None)
    assert [(checkpoint.folder / name).resolve() for name in checkpoint.weights] == parts


def test_a_dangling_link_is_refused_with_its_target(tmp_path):
    (tmp_path / "m.gguf").symlink_to("../../blobs/0123")
    with pytest.raises(StartupError, match=r"m\.gguf is a link to \.\./\.\./blobs/0123, which is missing"):
        resolve(str(tmp_path), None)


def test_a_file_with_a_tag_is_not_looked_for_on_the_hub(hub, tmp_path, monkeypatch):
    write_file(tmp_path / "m.gguf")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=r"m\.gguf is one GGUF file, and a tag such as 'Q8_0'"):
        resolve("m.gguf:Q8_0", None)
    assert not hub.requests


@pytest.mark.parametrize(("name", "tag"), [("blobs/sha256-0123", ""), ("blobs", ":Q8_0"), ("private/m.gguf", "")])
def test_a_private_path_is_refused_as_such(tmp_path, monkeypatch, name, tag):
    # Permission bits would not stop root.
    def deny(*_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    write_file(tmp_path / "blobs/sha256-0123")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        with pytest.raises(StartupError, match=f"{name} cannot be read: Permission denied"):
            resolve(f"{tmp_path / name}{tag}", None)


def test_safetensors_win_in_a_folder_unless_there_is_a_tag(tmp_path):
    [path] = write_file(tmp_path / "model-Q8_0.gguf")
    (tmp_path / "model.safetensors").touch()
    assert resolve(str(tmp_path), None)[0].path == path
    (tmp_path / "config.json").write_text("{}")
    assert resolve(str(tmp_path), None)[0].path == tmp_path
    assert resolve(f"{tmp_path}:Q8_0", None)[0].path == path


def test_a_folder_with_two_models_is_refused_with_the_choices(tmp_path):
    write_file(tmp_path / "m-Q4_K_M.gguf")
    write_file(tmp_path / "Q8_0/m.gguf", tensors_per_part=2)
    with pytest.raises(StartupError, match=r"ambiguous.*:TAG.* Q8_0/m-00001-of-00002\.gguf, m-Q4_K_M\.gguf"):
        resolve(str(tmp_path), None)


def test_a_folder_that_lacks_the_first_part_is_refused_by_its_name(tmp_path):
    write_file(tmp_path / "m.gguf", tensors_per_part=2)[0].unlink()
    with pytest.raises(StartupError, match=r"m-00001-of-00002\.gguf is missing: it is part 1 of 2"):
        resolve(str(tmp_path), None)


def test_a_file_with_no_tensors_is_refused(tmp_path):
    write_file(tmp_path / "vocabulary.gguf", num_tensors=0)
    with pytest.raises(StartupError, match=r"vocabulary\.gguf has no tensors"):
        resolve(str(tmp_path), None)


def test_a_mistyped_file_is_not_looked_for_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=r"typo\.gguf is missing"):
        resolve("typo.gguf", None)
    assert not hub.requests


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Returns a repository with a whole model, and a split whose first header takes several range requests."""
    folder = tmp_path_factory.mktemp("repository")
    paths = write_file(folder / "m-Q4_K_M.gguf")
    tokens = [f"token {index}" for index in range(30_000)]
    paths += write_file(folder / "Q8_0/m #1-Q8_0.gguf", 3, 2, prepare=lambda writer: writer.add_token_list(tokens))
    others = dict.fromkeys(["config.json", "README.md", "LICENSE", "mmproj-Q8_0.gguf"], b"unwanted")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths} | others


def download_model(model_id, revision=None):
    checkpoint, download = resolve(model_id, revision)
    download.fetch_companions()
    download.finish()
    return checkpoint


def test_a_tag_reads_the_headers_first_and_then_downloads_only_its_parts(hub, files):
    commit = hub.publish(REPO, files)
    parts = [name for name in files if name.startswith("Q8_0/")]
    checkpoint, download = resolve(f"{REPO}:q8_0", None)
    assert (checkpoint.name, checkpoint.commit, hub.downloads) == (f"{REPO}:q8_0", commit, [])
    assert download.missing_weights == {name: len(files[name]) for name in parts}
    download.fetch_companions()
    download.finish()
    assert hub.downloads == parts
    assert checkpoint.gguf == read_gguf(checkpoint.path)

    hub.requests.clear()
    assert resolve(f"{REPO}:q8_0", None)[1].missing_bytes == 0
    assert not [request for request in hub.requests if "/resolve/" in request]


def test_with_no_tag_safetensors_win_on_the_hub(hub, files):
    hub.publish(REPO, files)
    hub.publish(REPO, files | {"model.safetensors": b"weights"}, revision="both")
    assert download_model(REPO).path.name == "m-Q4_K_M.gguf"
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    assert list(download_model(REPO, "both").weights) == ["model.safetensors"]
    assert download_model(f"{REPO}:Q4_K_M", "both").path.name == "m-Q4_K_M.gguf"


def test_a_tag_on_a_repository_with_no_gguf_is_refused(hub):
    hub.publish(REPO, {"config.json": b"{}", "model.safetensors": b"weights"})
    with pytest.raises(StartupError, match="has no GGUF files"):
        resolve(f"{REPO}:Q4_K_M", None)


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "the Hub is down"])
def test_the_cache_serves_only_the_tags_that_it_has_whole(hub, files, monkeypatch, is_offline):
    hub.publish(REPO, files)
    downloaded = download_model(f"{REPO}:Q8_0")
    hub.outage_status = 503
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    checkpoint, download = resolve(f"{REPO}:Q8_0", None)
    assert (checkpoint.name, checkpoint.commit, download) == (downloaded.name, downloaded.commit, None)
    assert (checkpoint.gguf, checkpoint.weights) == (downloaded.gguf, downloaded.weights)
    with pytest.raises(StartupError, match=r"the copy in .* no GGUF model with the tag 'Q4_K_M'"):
        resolve(f"{REPO}:Q4_K_M", None)
    checkpoint.gguf.files[1].unlink()
    with pytest.raises(StartupError, match=r"00002-of-00002\.gguf is missing"):
        resolve(f"{REPO}:Q8_0", None)


def test_a_cached_tag_outlasts_the_download_of_another_from_a_later_commit(hub, files, monkeypatch):
    hub.publish(REPO, files)
    download_model(f"{REPO}:Q8_0")
    commit = hub.publish(REPO, files | {"README.md": b"new"})
    hub.downloads.clear()
    download_model(f"{REPO}:Q4_K_M")
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(f"{REPO}:Q8_0", None)[0].commit == commit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda name, data: {}, f"00002-of-00002.gguf is missing from {REPO}"),
        (lambda name, data: {name: data[:-100]}, f"00002-of-00002.gguf of {REPO} is cut off"),
        (lambda name, data: {name: b"version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
    ],
)
def test_a_bad_part_is_refused_before_any_download(hub, files, damage, message):
    [last] = [name for name in files if "00002-of" in name]
    hub.publish(REPO, {name: data for name, data in files.items() if name != last} | damage(last, files[last]))
    with pytest.raises(StartupError, match=message):
        resolve(f"{REPO}:Q8_0", None)
    assert not hub.downloads


def test_headers_need_the_token_and_are_retried(hub, files, monkeypatch):
    hub.publish(REPO, files)
    hub.gate_token = "secret"
    with pytest.raises(StartupError, match="is gated"):
        resolve(REPO, None)
    monkeypatch.setenv("HF_API_TOKEN", "secret")
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.faults = {"GET .*/resolve/": [429, None, 502]}
    assert len(resolve(REPO, None)[0].gguf.tensors) == 3


def test_a_mirror_may_ignore_ranges(hub, files):
    hub.publish(REPO, files)
    hub.serves_ranges = False
    checkpoint = download_model(f"{REPO}:Q8_0")
    assert checkpoint.gguf == read_gguf(checkpoint.path)


@pytest.mark.parametrize("model_id", [REPO, f"{REPO}:Q8_0"])
def test_a_weights_override_is_refused(hub, files, tmp_path, model_id):
    hub.publish(REPO, files)
    with pytest.raises(StartupError, match="--weights-cache-override cannot be used with a GGUF model"):
        resolve(model_id, None, override=WeightsOverride(tmp_path, tmp_path / "links"))
