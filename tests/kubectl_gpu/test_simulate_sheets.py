"""Lists of nodes and pods, as spreadsheets save them."""

import pytest

from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.simulate import trace

HEADER = "sn,cpu_milli,memory_mib,gpu,model\n"
A = "a-1,64000,262144,2,T4\na-2,64000,262144,2,T4\n"
B = "b-1,32000,131072,1,L4\n"
PLAIN = "cpu_milli,memory_mib,gpu\n64000,262144,2\n64000,262144,2\n"
NAMED = (HEADER + A).replace(",model", "").replace(",T4", "")
TWO, ONE, FOUR = (64000, 2**38, 2), (32000, 2**37, 1), (128000, 2**39, 4)


def read(tmp_path, content, reader=trace.read_nodes):
    """What was read, and the lines that were said to be left out."""
    path, notes = tmp_path / "list.csv", []
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    found = reader(path, notes.append)
    return found, [note.removeprefix(str(path)) for note in notes]


def nodes(tmp_path, content):
    found, notes = read(tmp_path, content)
    sizes = [(n.capacity["cpu"], n.capacity["memory"], len(n.gpus)) for n in found]
    return sizes, [int(note.split(":")[1]) for note in notes]


@pytest.mark.parametrize(
    "total",
    [
        *(
            f"{label},128000,524288,4,"
            for label in (
                "Total",
                "total",
                "TOTAL:",
                "Summe",
                "合计",
                "Kokku",
                "All nodes",
                "Σ",
                "",
            )
        ),
        "Total,128000,524288,4,T4",
        "Total (2 nodes),128000,524288,4,-",
        ",128000,524288,4,Total",
        "Total,,,4,",
        ",,,4,",
        "Total,96000,393216,3,",
        'Total,"128,000","524,288",4,',
        "Total,=SUM(B2:B3),=SUM(C2:C3),=SUM(D2:D3),",
        "Average,64000,262144,2,",
    ],
)
def test_a_row_of_totals_is_left_out_and_named_wherever_it_stands(tmp_path, total):
    assert nodes(tmp_path, f"{HEADER}{A}{total}\n") == ([TWO, TWO], [4])
    assert nodes(tmp_path, f"{HEADER}{A},,,,\n{total}\n") == ([TWO, TWO], [5])
    assert nodes(tmp_path, f"{HEADER}{total}\n{A}") == ([TWO, TWO], [2])


@pytest.mark.parametrize(
    "labels",
    [("Rack A Total", "Rack B Total", "Grand Total"), ("", "", ""), ("Rivi A", "Rivi B", "Kokku")],
)
def test_subtotals_are_left_out(tmp_path, labels):
    a, b, both = labels
    text = f"{HEADER}{A}{a},128000,524288,4,\n{B}{b},32000,131072,1,\n{both},160000,655360,5,\n"
    assert nodes(tmp_path, text) == ([TWO, TWO, ONE], [4, 6, 7])


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}{A}b-1,128000,524288,4,T4\n",
        f"{HEADER}{A}big,128000,524288,4,A100\n",
        f"{HEADER}{A}total-energy-1,128000,524288,4,T4\n",
        f"{NAMED}b-1,128000,524288,4\n",
        "cpu_milli,memory_mib,gpu,model\n" + "64000,262144,2,T4\n" * 2 + "128000,524288,4,T4\n",
    ],
)
def test_a_node_that_equals_the_sum_of_those_above_is_kept(tmp_path, text):
    assert nodes(tmp_path, text) == ([TWO, TWO, FOUR], [])


@pytest.mark.parametrize(
    "text",
    [
        f"{PLAIN}128000,524288,4\n",
        f"{NAMED}cluster,128000,524288,4\n",
        f"{NAMED}Kokku,128000,524288,4\n",
        f"{HEADER}{A}rack-a,128000,524288,4,\n",
        f"{HEADER}{A}All T4,128000,524288,4,T4\n",
        f"{HEADER}{A}Keskmine,64000,262100,2,\n",
        f"{HEADER}{A},96000,393216,3,\n",
    ],
)
def test_a_row_that_could_be_either_is_not_guessed_at(tmp_path, text):
    with pytest.raises(InputError, match=r"list.csv:4: .* may be a row of totals; delete it"):
        nodes(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        (f"GPU nodes in December\n\n{HEADER}{A}", [1]),
        (f"Nodes; by rack; 2026,,,,\n,,,,\n{HEADER}{A}", [1]),
        ("sep=;\n" + (HEADER + A).replace(",", ";"), [1]),
        (f'{HEADER}{A}\nCounted by Ana, in May\n"Two\nlines",,,,\nEnd\n', [5, 6, 8]),
        (f"{PLAIN}Source: inventory\n", [4]),
        (HEADER + A.replace("\n", f"\n{HEADER}", 1), [3]),
        ("".join(f",{line.replace(',', ',,')},\n" for line in (HEADER + A).splitlines()), []),
        (f" SN , CPU (milli),Memory MiB,GPU,Model\n{A}", []),
        ((HEADER + A).replace(",", "\t").encode("utf-16"), []),
        ((HEADER + A).replace("\n", "\r").encode("utf-8-sig"), []),
        (f"{HEADER}a-1,64000.0,262144.00,2.000,T4\na-2,6.4E+04,262144,2,T4\n", []),
        (HEADER.replace(",", ";") + "a;64.000;262.144;2,0;T4\nb;64 000;262\xa0144,00;2;T4\n", []),
        (HEADER + 'a,"64,000","262,144",2,T4\nb,64\'000,"2,62,144",2,T4\n', []),
    ],
)
def test_the_forms_of_a_sheet_give_the_same_nodes(tmp_path, text, left_out):
    assert nodes(tmp_path, text) == ([TWO, TWO], left_out)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"PK\x03\x04\x14\x00\xff", "list.csv is a workbook, such as .xlsx"),
        (f"{HEADER}{A}Größe\n".encode("cp1252"), ":4: byte 80 is not UTF-8; save"),
        (f"{HEADER}a-1,64.000,262144,2,T4\n", ":2: cpu_milli: '64.000' may mean 64000 or 64;"),
        (f"{HEADER}a-1,64,000,262,144,2,T4\n", ":2: has more cells than the header"),
        (f"{HEADER}{A}a-3,64000,262144,2.5,T4\n", ":4: gpu: '2.5' is not a whole number"),
        (f"{HEADER}{A}a-3,,,,T4\n", ":4: cpu_milli|:4: gpu: is empty"),
        (f"{HEADER}{A}a-3,n/a,n/a,n/a,T4\n", ":4: gpu: 'n/a' is not a whole number"),
        (
            f"{HEADER}-,cores,GiB,-,-\n{A}",
            ":2: '-, cores, GiB, -, -' has no number; if it gives units",
        ),
        (f'{HEADER}a-0,1,1,1,"T4\n{A}', ":2: not valid CSV"),
        (f"{HEADER}{A}sn,gpu,cpu_milli,memory_mib\nb,1,2,3\n", ":4: this header differs"),
        (f"gpu,{HEADER}1,{B}", ":1: two columns are gpu"),
        (f"Nodes\n{HEADER.replace('gpu', 'cards')}{A}", ":2 has no column gpu"),
        ("", "list.csv has no column cpu_milli"),
        (HEADER, "lists no node with a GPU"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        nodes(tmp_path, text)


PODS = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,scheduled_time,user\n"
    "sum-1,1000,1024,1,250,0,60,0,Sum Li\nsum-2,1000,1024,1,250,5,60,5,total\n"
)


@pytest.mark.parametrize("reader", [trace.read_pods, trace.read_timed_pods])
@pytest.mark.parametrize("total", ["Total,2000,2048,2,500,5,120,5,", ",2000,2048,2,500,,,,"])
def test_pods_are_read_in_the_same_way(tmp_path, reader, total):
    expected, notes = read(tmp_path, PODS, reader)
    assert (len(expected), notes) == (2, [])
    found, notes = read(tmp_path, f"May,,,\n{PODS}{total}\n", reader)
    assert found == expected
    assert [note.split(",")[0] for note in notes] == [":1: left out", ":5: left out"]


def test_a_timed_trace_names_the_pods_and_the_columns_that_it_does_not_use(tmp_path):
    text = PODS.replace("user", "Username") + "c-1,1,1,0,0,0,9,0,a\nc-2,1,1,1,500,0,9,,a\n"
    assert read(tmp_path, text, trace.read_timed_pods)[1] == [
        ":1: the column 'Username' is not read; rename it if it is user",
        ": left out pods with no GPU: line 4",
        ": left out pods with no scheduled_time: line 5",
    ]


def test_slurms_columns_and_times_are_named_with_what_to_write(tmp_path):
    header = "cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,{},{}\n"
    row = "1,1,1,1000,0,9,lab,1-04:00:00\n"
    assert read(tmp_path, header.format("Account", "Timelimit") + row, trace.read_timed_pods)[
        1
    ] == [
        ":1: the column 'Account' is not read; rename it if it is namespace",
        ":1: the column 'Timelimit' is not read; rename it if it is max_runtime",
    ]
    with pytest.raises(InputError, match=r":2: max_runtime: '1-04:00:00' .* did you mean 28h"):
        read(tmp_path, header.format("namespace", "max_runtime") + row, trace.read_timed_pods)
