"""Data sets are read in the forms that people keep them, and bad files are explained."""

import gzip
import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from wolfling.lab.data import MNIST, Location, read_cifar10, read_mnist, read_ptb
from wolfling.lab.errors import InputError

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


@pytest.mark.parametrize("folder", ["", "mnist", "MNIST/raw"])
@pytest.mark.parametrize("form", ["gzipped", "plain", "dotted"])
def test_mnist_in_each_layout(files, write, tmp_path, pixels, folder, form):
    contents = files["mnist"]
    if form != "gzipped":
        contents = {name[:-3]: gzip.decompress(data) for name, data in contents.items()}
    if form == "dotted":
        contents = {name.replace("-idx", ".idx"): data for name, data in contents.items()}
    write(contents, folder)
    (images, _), (_, labels) = read_mnist(Location(tmp_path))
    assert (images[..., 0].numpy() == pixels[:32, 0, :28, :28]).all()
    assert labels.tolist() == [2, 3, 4, 5, 6, 7, 8, 9]


def test_fashion_mnist_is_not_taken_for_mnist(files, write, tmp_path):
    write(files["mnist"], "FashionMNIST/raw")
    with pytest.raises(InputError, match=r"not found.*--download"):
        read_mnist(Location(tmp_path))


@pytest.mark.parametrize("form", ["folder", "parent", "gztar", "zip", "folder of the archive"])
def test_cifar10_in_each_layout(files, write, tmp_path, pixels, form):
    path = write(files["cifar10"], "files/cifar-10-batches-bin")
    if form == "parent":
        path = path.parent
    elif form != "folder":
        kind = "zip" if form == "zip" else "gztar"
        path = shutil.make_archive(tmp_path / "cifar-10-binary", kind, path.parent)
    (images, labels), (test_images, _) = read_cifar10(
        Location(tmp_path if form == "folder of the archive" else path)
    )
    assert (images.permute(0, 3, 1, 2).numpy() == pixels[:30]).all()
    assert labels.tolist() == [n % 10 for n in range(30)]
    assert len(test_images) == 6


@pytest.mark.parametrize("form", ["folder", "archive", "folder of the archive"])
def test_cifar10_pickles_are_refused(write, tmp_path, form):
    path = write({"data_batch_1": b"\x80\x02}"}, "files/cifar-10-batches-py")
    if form != "folder":
        path = shutil.make_archive(tmp_path / "cifar-10-python", "gztar", path.parent)
    with pytest.raises(InputError, match=r"binary version, cifar-10-binary\.tar\.gz"):
        read_cifar10(Location(tmp_path if form == "folder of the archive" else path))


@pytest.mark.parametrize(
    "save",
    [
        bytes,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.rstrip(),
        lambda text: text.replace(b"\n", b"\n\n"),
    ],
)
def test_ptb_as_editors_save_it(files, write, save):
    folder = write({name: save(text) for name, text in files["ptb"].items()})
    train, validation, _ = read_ptb(Location(folder))
    the, dog, end, cat, saw, ran = range(6)
    assert train.tolist() == [the, cat, saw, the, dog, end, the, dog, ran, end] * 20
    assert validation.tolist() == [the, cat, ran, end] * 20


def _unzipped(change):
    return lambda data: gzip.compress(change(gzip.decompress(data)))


@pytest.mark.parametrize(
    ("dataset", "name", "damage", "message"),
    [
        ("mnist", IMAGES, lambda data: data[:-50], "ended before"),
        ("mnist", IMAGES, lambda _: b"<html>Not found</html>", "Not a gzipped"),
        ("mnist", IMAGES, _unzipped(lambda data: data[:-1]), "where its header gives"),
        ("mnist", IMAGES, _unzipped(lambda _: b""), "not an IDX file"),
        ("mnist", LABELS, _unzipped(lambda data: data[:-1] + b"\x30"), "labels above 9"),
        ("mnist", LABELS, lambda _: None, "not found"),
        ("cifar10", "data_batch_2.bin", lambda data: data[:-1], "not whole records"),
        ("cifar10", "data_batch_2.bin", lambda data: data[:3073], "truncated"),
        ("ptb", "ptb.valid.txt", lambda data: data[:-4], "the word 'r'"),
        ("ptb", "ptb.valid.txt", lambda _: b"", "empty"),
        ("ptb", "ptb.train.txt", lambda data: data.decode().encode("utf-16"), "utf-8"),
    ],
)
def test_a_bad_file_is_named(files, write, dataset, name, damage, message):
    contents = files[dataset] | {name: damage(files[dataset][name])}
    folder = write({name: data for name, data in contents.items() if data is not None})
    read = {"mnist": read_mnist, "cifar10": read_cifar10, "ptb": read_ptb}[dataset]
    with pytest.raises(InputError, match=message) as error:
        read(Location(folder))
    assert name.removesuffix(".gz") in str(error.value)
    assert "--download" in str(error.value)


def test_a_file_that_unpacks_past_the_limit_is_refused(files, write, monkeypatch):
    monkeypatch.setattr("wolfling.lab.data.files.MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read_mnist(Location(write(files["mnist"])))


@pytest.fixture
def mirror(files, write, monkeypatch):
    """MNIST, served on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=write(files["mnist"], "served"))
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        checksums = {name: hashlib.md5(data).hexdigest() for name, data in files["mnist"].items()}
        yield replace(MNIST, url=f"http://127.0.0.1:{server.server_port}/", checksums=checksums)
        server.shutdown()


def test_download_fetches_only_what_is_missing(mirror, files, write, tmp_path):
    own = gzip.compress(gzip.decompress(files["mnist"][LABELS]), compresslevel=0)
    folder = write({LABELS: own}, "data/mnist")
    (images, _), _ = read_mnist(Location(folder.parent, download=True), mirror)
    assert len(images) == 32
    assert (folder / LABELS).read_bytes() == own


def test_a_download_that_fails_its_checksum_is_not_kept(mirror, write, tmp_path):
    write({IMAGES: b"altered"}, "served")
    with pytest.raises(InputError, match="MD5 hash"):
        read_mnist(Location(tmp_path / "data", download=True), mirror)
    assert list((tmp_path / "data/mnist").iterdir()) == []
