"""Banking77's CSV files, in the forms in which people save them."""

import pytest

from wolfling.lab.data import Location
from wolfling.lab.data.banking77 import read_banking77
from wolfling.lab.errors import InputError

PLAIN = 'text,category\n"Why, a £1 fee?",fee\n"\nMy ""new"" card\nis late",card\nIt costs €2,fee\n'
QUERIES = [("Why, a £1 fee?", 1), ('My "new" card is late', 0), ("It costs €2", 1)]


def read(folder, train, test=PLAIN.encode()):  # noqa: B008
    (folder / "train.csv").write_bytes(train)
    (folder / "test.csv").write_bytes(test)
    return read_banking77(Location(folder))


@pytest.mark.parametrize(
    "saved",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace(",c", ";c").replace(",f", ";f").encode(),
        ("Queries\n\n" + PLAIN.replace("text,category", "Text, Category") + ",\n\n").encode(),
        ',category,text\n0,fee,"Why, a £1 fee?"\n1,card,"My ""new"" card is late"\n'
        "2,fee,It costs €2".encode(),
    ],
)
def test_each_form_gives_the_same_queries(tmp_path, saved):
    assert read(tmp_path, saved) == [QUERIES, QUERIES]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("", "no header"),
        ("text,category\n", "no queries"),
        (PLAIN + "Why, oh why,fee\n", "row 4 is not one text with one category"),
        (PLAIN + '"Cut short', "row 4"),
        ("text,category\nA fee?,fee\n", "test.csv has the intent 'card', which train.csv lacks"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, saved, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, saved.encode())
