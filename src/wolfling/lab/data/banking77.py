"""Banking77: customers' queries to a bank, each with one of 77 intents, in two CSV files."""

import csv
import io
from typing import NamedTuple

from charset_normalizer import from_bytes

from wolfling.lab.data.files import DataSet, Location
from wolfling.lab.errors import InputError

BANKING77 = DataSet(
    "banking77",
    "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/",
    {
        "train.csv": "cec64185f4197906aabce0781ef9a19b",
        "test.csv": "8dcd9dc31b686c75ec1f24bf23c140cb",
    },
    folders=("banking_data", "task-specific-datasets/banking_data"),
    archives=("task-specific-datasets-master.zip",),
)

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = ",;\t|"
_INTENT_COLUMNS = ("category", "label_text", "intent", "label")


class Query(NamedTuple):
    """A query, and the position of its intent in the alphabetical order of all intents."""

    text: str
    intent: int


def read_banking77(where: Location) -> list[list[Query]]:
    """Return the training and the test queries."""
    train, test = where.read(BANKING77, dict.fromkeys(BANKING77.checksums, _rows))
    in_train, in_test = ({intent for _, intent in rows} for rows in (train, test))
    if in_train != in_test:
        intent = min(in_train ^ in_test)
        has, lacks = ("train", "test") if intent in in_train else ("test", "train")
        raise InputError(
            f"{has}.csv has the intent {intent[:40]!r}, which {lacks}.csv lacks, so one of them "
            "is truncated or altered. Replace them, or remove them and pass --download."
        )
    numbers = {intent: number for number, intent in enumerate(sorted(in_train))}
    return [[Query(text, numbers[intent]) for text, intent in rows] for rows in (train, test)]


def _rows(data: bytes) -> list[tuple[str, str]]:
    """Return each row's text and intent. Runs of white space become one space."""
    text = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    lines = io.StringIO(str(text or ""), newline=None)
    delimiter, text_column, intent_column, width = _read_header(lines)
    rows: list[tuple[str, str]] = []
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [" ".join(cell.split()) for cell in row]
            if not any(cells):
                continue
            cells += [""] * width
            if not cells[text_column] or not cells[intent_column] or any(cells[width:]):
                raise ValueError(f"its row {len(rows) + 1:,} is not one text with one category")
            rows.append((cells[text_column], cells[intent_column].casefold()))
    except csv.Error as error:
        raise ValueError(f"its row {len(rows) + 1:,} is not CSV ({error})") from error
    if not rows:
        raise ValueError("it has no queries")
    return rows


def _read_header(lines: io.StringIO) -> tuple[str, int, int, int]:
    """Read up to the header. Return the delimiter, the two columns, and the number of columns."""
    for line in lines:
        for delimiter in _DELIMITERS:
            names = [name.strip().strip('"').strip().casefold() for name in line.split(delimiter)]
            intent = next((name for name in _INTENT_COLUMNS if name in names), None)
            if intent and "text" in names:
                return delimiter, names.index("text"), names.index(intent), len(names)
    raise ValueError("it has no header with the columns text and category")
