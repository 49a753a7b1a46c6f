from pathlib import Path

import pytest
from mlperf_support import by_name, write_result

from slicewise import InputError, analyze

CLEAN = """name,benchmark,accelerator,chips,global_batch,minutes_to_train,tokens_to_train
Zürich,gpt3,v6e,1024,2048,50.5,1200000000
large,gpt3,v6e,3072,6144,20.25,1400000000
old,gpt3,v5p,2048,4096,29.625,1300000000
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER = "name,accelerator,chips,minutes_to_train\n"


def read(text, encoding="utf-8", **options):
    Path("results.csv").write_bytes(text.encode(encoding))
    return analyze("results.csv", **options)


def test_a_table_gives_the_measures():
    result = read(CLEAN)
    row = by_name(result)["large"]
    assert row["tokens_per_second"] == pytest.approx(1.4e9 / 1215)
    assert row["cost_usd"] == pytest.approx(3072 * 20.25 / 60 * 2.7)
    assert row["emfu"] == pytest.approx(1.4e9 / 1215 * 1061.9e9 / 3072 / 918e12, rel=1e-4)
    assert row["convergence_scaling"] == pytest.approx(50.5 / 20.25 / 3)
    assert row["weak_scaling"] == pytest.approx(14 / 12 * 50.5 / 20.25 / 3)
    assert (row["scaling_basis"], row["steady_tokens_per_second"]) == ("end_to_end", None)
    assert [(one["cheaper"], one["dearer"]) for one in result["comparisons"]] == [("Zürich", "old")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SEMICOLONS, "cp1252"),
        ("sep=;\n" + SEMICOLONS.replace("1024", "1.024").replace("1200000000", "1,2E+09"), "utf-8"),
        (SEMICOLONS.replace("1300000000", "1\u202f300\u202f000\u202f000"), "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("1024", '"1,024"').replace("\n", "\r"), "utf-8"),
        (
            "Results, by name\n\n" + CLEAN.replace("\n", "\n,,,,,,\n") + "Total,,,6144\nBy me",
            "utf-8",
        ),
        (CLEAN.replace("name", " Name").replace("minutes_to_train", "Minutes to Train"), "utf-8"),
        (CLEAN.replace("50.5", "\uff15\uff10\uff0e\uff15"), "utf-8"),
        (CLEAN.replace("\n", ",Model\n"), "utf-8"),
        (CLEAN.replace("v6e", "Trillium").replace(",", ", "), "utf-8"),
    ],
)
def test_a_table_as_spreadsheets_save_it_gives_the_clean_result(text, encoding):
    assert read(text, encoding) == read(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["雮掯栉啮", "Ãœber-§±¶", "試験🙂"])
def test_names_in_any_script_come_through(name, encoding):
    assert name in by_name(read(CLEAN.replace("Zürich", name), encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["€", "™", "ÅÄÖ", "½ “pod”"])
def test_a_few_odd_letters_do_not_change_the_encoding(name, encoding):
    assert name in by_name(read(f"„{name}\n{HEADER}{name},v6e,8,5", encoding))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "name;chips;minutes_to_train\na;8;27.330",
            r"'27.330' \(minutes_to_train, line 2\) may be",
        ),
        (HEADER + 'a,v6e,8,"27,330"', "may be 27.33 or 27330"),
        (HEADER + 'a,v6e,8,2.5\nb,v6e,8,"2,5"', "needs a decimal point and '2,5'"),
        (HEADER + "a,v6e,8,2,5", "line 2 has more cells than the header"),
        ("name,chips,hours\na,8,1", "needs the columns name and minutes_to_train"),
        ("name,chips,Chips,minutes_to_train\na,8,8,1", "two columns give chips"),
        (HEADER + 'a,v6e,8,2\n"b,v6e,8,3\nc,v6e,8,4', "the quote before 'b,v6e,8,3' takes in"),
        (HEADER, "no row under the header"),
        ("", "needs the columns"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_bad_cell_costs_only_what_depends_on_it():
    rows = by_name(read(HEADER + "a,v6e,8,60\nb,v6e,many,30\nc,v6e,16,n/a\nd,v6e,0,-3"))
    assert rows["a"]["cost_usd"] == pytest.approx(21.6)
    assert "'many' (chips, line 3) should be a positive whole" in rows["b"]["unknown"]["cost_usd"]
    assert (rows["b"]["minutes_to_train"], rows["c"]["chips"]) == (30, 16)
    assert rows["d"]["chips"] is rows["d"]["minutes_to_train"] is None


def test_a_tables_own_cost_stands_unless_a_price_is_given():
    text = HEADER[:-1] + ",cost_usd\na,v6e,8,60,$16"
    assert read(text)["systems"][0]["cost_usd"] == 16
    assert read(text, prices={"v6e": 1})["systems"][0]["cost_usd"] == 8


def test_a_tables_own_cost_needs_no_chips_and_its_percentages_need_their_sign():
    (row,) = read("name,minutes_to_train,cost_usd,emfu\na,60,16,45", html="page.html")["systems"]
    assert (row["cost_usd"], row["emfu"]) == (16, None)
    assert "should be a fraction" in row["notes"][0]


def test_the_csv_output_runs_no_formula_and_reads_back():
    write_result("=cmd|' calc'!A0", [60], chips=8)
    write_result("@large, too", [40], chips=16, batch=64)
    first = analyze("v9.0", csv="out.csv", precision="fp8")
    assert "\n'=cmd" in Path("out.csv").read_text()
    for before, after in zip(first["systems"], analyze("out.csv")["systems"], strict=True):
        for key in ("name", "cost_usd", "mfu", "weak_scaling", "convergence_scaling"):
            assert after[key] == pytest.approx(before[key])
