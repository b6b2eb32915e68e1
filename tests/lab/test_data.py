"""Data sets are read in the forms that people keep them, and bad files are explained."""

import gzip
import hashlib
import pickle
import shutil
import struct
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from wolfling.lab.data import FASHION_MNIST, MNIST, Location, read_cifar10, read_mnist, read_ptb
from wolfling.lab.errors import InputError

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


@pytest.mark.parametrize("folder", ["", "mnist", "MNIST/raw"])
@pytest.mark.parametrize("form", ["gzipped", "plain", "dotted", "unpacked under its old name"])
def test_mnist_in_each_layout(files, write, tmp_path, pixels, folder, form):
    contents = files["mnist"]
    if form != "gzipped":
        contents = {name[:-3]: gzip.decompress(data) for name, data in contents.items()}
    if form == "unpacked under its old name":
        contents = {f"{name}.gz": data for name, data in contents.items()}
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


def python_2_pickle(rows, labels):
    """The opcodes of the published batches, which hold their bytes as Python 2 strings."""
    return b"".join(
        [
            b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\n",
            b"ndarray\nq\x04K\x00\x85U\x01b\x87Rq\x05(K\x01K%cM\x00\x0c\x86cnumpy\n" % len(rows),
            b"dtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07(K\x03U\x01|NNNJ\xff\xff\xff\xff",
            b"J\xff\xff\xff\xffK\x00tb\x89T" + struct.pack("<I", rows.size) + rows.tobytes(),
            b"tbU\x06labelsq\x08]q\x09(" + b"".join(b"K%c" % label for label in labels) + b"eu.",
        ]
    )


def python_3_pickle(protocol, order):
    def dump(rows, labels):
        batch = {b"labels": labels, b"data": rows.copy(order), b"filenames": [b"a.png"]}
        return pickle.dumps(batch, protocol)

    return dump


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    "dump", [python_2_pickle, *(python_3_pickle(p, order) for p in (2, 4, 5) for order in "CF")]
)
def test_cifar10_as_torchvision_leaves_it(files, write, tmp_path, pixels, dump, archived):
    batches = {
        name.removesuffix(".bin"): dump(pixels[6 * n : 6 * n + 6].reshape(6, -1), [n] * 6)
        for n, name in enumerate(files["cifar10"])
    }
    root = write(batches, "files/cifar-10-batches-py").parent
    if archived:
        shutil.make_archive(tmp_path / "cifar-10-python", "gztar", root)
    (images, labels), _ = read_cifar10(Location(tmp_path if archived else root))
    assert (images.permute(0, 3, 1, 2).numpy() == pixels[:30]).all()
    assert labels.tolist() == [n // 6 for n in range(30)]


def test_a_pickle_is_never_run(files, write, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="a pickle of 0 labels"):
        read_cifar10(Location(write(dict.fromkeys(files["cifar10"], pickle.dumps(Payload())))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("simple-examples.tgz", "gztar"), ("a.tar.gz", "tar"), ("a.txz", "xztar"), ("A.ZIP", "zip")],
)
def test_an_archive_is_read_whatever_its_name(files, write, tmp_path, name, kind):
    folder = write(files["ptb"], "files/copy/simple-examples/data")
    archive = Path(shutil.make_archive(tmp_path / "b", kind, tmp_path / "files"))
    archive = archive.rename(tmp_path / name)
    expected = read_ptb(Location(folder))[0].tolist()
    assert read_ptb(Location(archive))[0].tolist() == expected
    if name == "simple-examples.tgz":
        assert read_ptb(Location(tmp_path))[0].tolist() == expected
    archive.write_bytes(archive.read_bytes()[:200])
    with pytest.raises(InputError, match=name):
        read_ptb(Location(archive))


@pytest.mark.parametrize(
    ("wanted", "ink", "labels", "message"),
    [
        (FASHION_MNIST, 0.19, 32, "hold mnist's images"),
        (MNIST, 0.5, 32, "hold fashion-mnist's images"),
        (MNIST, 0.33, 10_000, "do not start with its labels"),
    ],
)
def test_another_data_set_under_the_same_names_is_refused(write, wanted, ink, labels, message):
    images = (np.random.default_rng(0).random((labels, 28, 28)) < ink).tobytes()
    pair = {
        "images-idx3": struct.pack(">4I", 2051, labels, 28, 28) + images,
        "labels-idx1": struct.pack(">2I", 2049, labels) + bytes(labels),
    }
    contents = {f"{p}-{kind}-ubyte": data for p in ("train", "t10k") for kind, data in pair.items()}
    with pytest.raises(InputError, match=message):
        read_mnist(Location(write(contents)), wanted)


def test_a_published_text_cut_between_two_words_is_refused(files, write):
    start = b" no it was n't black monday \n but while the \n"
    with pytest.raises(InputError, match=r"ptb\.test\.txt: it is truncated.* 9 words for 78,669"):
        read_ptb(Location(write(files["ptb"] | {"ptb.test.txt": start})))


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
        ("mnist", IMAGES, lambda _: b"<html>Not found</html>", "not an IDX file"),
        ("mnist", IMAGES, _unzipped(lambda data: data[:-1]), "where its header gives"),
        ("mnist", IMAGES, _unzipped(lambda _: b""), "not an IDX file"),
        ("mnist", LABELS, _unzipped(lambda data: data[:-1] + b"\x30"), "labels above 9"),
        ("mnist", LABELS, lambda _: None, "not found"),
        ("cifar10", "data_batch_2.bin", lambda data: data[:-1], "not complete records"),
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
    monkeypatch.setattr("wolfling.lab.data.containers.MAX_FILE_BYTES", 1000)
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
