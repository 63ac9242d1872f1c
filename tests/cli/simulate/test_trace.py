import pytest

from virtualflow_cli.simulate.csv_table import TableError
from virtualflow_cli.simulate.trace import read_trace

HEADER = "name,arrival_seconds,priority,gpus,virtual_nodes,duration_seconds,serial_fraction"
PLAIN = f"{HEADER}\nZoë,1200,5,2,4,1439.5,0.25\n"
SEMICOLONS = HEADER.replace(",", ";")


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("cp1252"),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace("\n", "\r").encode(),
        f"sep=;\n{SEMICOLONS}\nZoë;1.200;5;2;4;1.439,5;0,25\n;;;;;;\n".encode(),
        f"{SEMICOLONS}\nZoë;1\u00a0200;5;2;4;1\u202f439,5;25 %\n".encode(),
        f'Jobs, March\n\n{HEADER},note,\n\n"Zoë", "1,200", 5.0, 2.0, 4, "1,439.5", 2.5E-1,"a\nb",\n'.encode(),
        "Serial fraction,Duration (seconds),Virtual Nodes,GPUs,Priority,Arrival seconds,Name\n"
        ".25,1439.5,4,2,5,1200,Zoë".encode(),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(data):
    (job,) = read_trace(data)
    assert list(job.model_dump(exclude_none=True).values()) == ["Zoë", 1200, 5, 2, 4, 1439.5, 0.25, 1]


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be"), ("", "cp1252")],
)
@pytest.mark.parametrize("name", ["é", "Å", "ñu", "Größe", "Ærø", "œuvre", "Šárka", "5 €", "½ µ", "“x”"])
@pytest.mark.parametrize("plain_rows", [0, 15_000])
def test_one_accented_name_is_read_right_even_as_the_last_bytes(name, mark, encoding, plain_rows):
    header = HEADER.removeprefix("name,") + ",name\n"
    text = mark + header + ",,,,,,        \n" * plain_rows + f"0,1,1,1,5,0,{name}"
    assert [job.name for job in read_trace(text.encode(encoding))] == [name]


def test_a_byte_that_windows_1252_lacks_spoils_only_its_own_letter():
    (job,) = read_trace(PLAIN.replace("Zoë", "ťuk é").encode("cp1250"))
    assert job.name == "\ufffduk é"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("PK\x03\x04", "Save the sheet as CSV"),
        ("a,0,1,1,1,5,0", "no header"),
        (HEADER, "no jobs"),
        (HEADER.replace("gpus", "gpu"), "line 1: the header lacks gpus"),
        (f"{HEADER},GPUs", "has gpus twice"),
        (f'{PLAIN}\n"two\nlines",0,1,1,1,5,0\nb,0,1,many,1,5,0', r"line 6, column 4 \(gpus\): 'many' is not a number"),
        (f"{HEADER}\na,0,1,1.5,2,5,0", r"line 2, column 4 \(gpus\): '1.5' should be a valid integer"),
        (f"{HEADER}\na,0,1,1,1,nan,0", r"column 6 \(duration_seconds\): 'nan' is not a number"),
        (f"{HEADER}\na,0,1,1,1,1e999,0", r"column 6 .* finite"),
        (f"{HEADER}\na,-1,1,1,1,5,0", r"column 2 .* greater than or equal to 0"),
        (f"{HEADER}\na,0,1,1,1,5", r"column 7 .* it is empty"),
        (f"{HEADER}\na,0,1,4,2,5,0", r"column 4 .* need a virtual node each"),
        (f"{HEADER},min_gpus\na,0,1,2,2,5,0,3", r"column 8 \(min_gpus\): 3 is more"),
        (f"{HEADER}\na,0,1,1,1,5,0,5", "line 2 has 8 values, and the header 7"),
        (f"{SEMICOLONS}\na;0;1;1;1;1.200;0", r"column 6 .* decimals or thousands"),
        (f"{SEMICOLONS}\na;0;1;1;1;5,5;0.5", r"column 7 .* decimal mark ','"),
    ],
)
def test_a_bad_trace_is_refused_with_the_place_and_the_cause(text, message):
    with pytest.raises(TableError, match=message):
        read_trace(text.encode())
