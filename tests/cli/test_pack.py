import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from lastuse.cli import main
from lastuse.placement import check
from lastuse.placement.csv import read_csv

PROBLEM = "id,lower,upper,size\na,0,2,4\nb,2,4,3\nc,3,5,3\n"
MARKUP = "</script><b id=bold>{{ 7 * 7 }}&amp;<!--"


@pytest.fixture
def pack(tmp_path, monkeypatch, capsys):
    """Run the command on `content`, for its exit status, output and errors."""

    def run(*arguments, content=PROBLEM, file="in.csv"):
        (tmp_path / "in.csv").write_text(content)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["lastuse", "pack", file, *arguments])
        with pytest.raises(SystemExit) as leaving:
            main()
        return leaving.value.code, *capsys.readouterr()

    return run


def test_the_layout_is_written_and_can_be_read_again(pack, tmp_path):
    status, output, errors = pack("--capacity", "6", "-o", "out.csv")
    assert (status, errors) == (0, "")
    assert "height       6 bytes" in output
    table = read_csv(tmp_path / "out.csv")
    assert table.ids == ["a", "b", "c"]
    check(table.buffers, [buffer.offset for buffer in table.buffers], 6)
    assert pack("--capacity", "6", file="out.csv") == (0, output, "")


def test_json_is_all_that_is_printed(pack):
    status, output, _ = pack(
        "--json", "--capacity", "1KiB", content="id,lower,upper,size,offset\na,0,1,4,8\n"
    )
    assert status == 0
    assert json.loads(output) == {
        "fits": True,
        "buffers": 1,
        "capacity_bytes": 1024,
        "lower_bound_bytes": 4,
        "height_bytes": 12,
        "offsets": {"a": 8},
    }


def test_no_fit_is_status_1_and_writes_nothing(pack, tmp_path):
    status, output, errors = pack("--capacity", "5", "--json", "-o", "out.csv", "--html", "out.html")
    assert (status, errors) == (1, "lastuse: no layout fits 5 bytes: the buffers need at least 6\n")
    assert json.loads(output).items() >= {"fits": False, "proved": True}.items()
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_colliding_offsets_are_named_by_id(pack):
    status, _, errors = pack(content="id,lower,upper,size,offset\nkeys,0,2,4,0\nvalues,1,3,4,2\n")
    assert status == 1
    assert "'keys' and 'values' collide at time 1" in errors


def test_unused_gaps_are_mentioned_and_prove_nothing(pack):
    content = "id,lower,upper,size,gaps\na,0,9,4,2-7\nb,3,5,4,\n"
    status, output, errors = pack("--json", "--capacity", "4", content=content)
    assert (status, json.loads(output)["proved"]) == (1, False)
    assert "gaps are not used" in errors


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {"content": PROBLEM + "d,0,1,-1\n"}, "in.csv, row 5: size cannot be negative"),
        ([], {"file": "absent.csv"}, "cannot read absent.csv"),
        ([], {"file": "."}, "cannot read ."),
        (["--capacity", "lots"], {}, "cannot read 'lots' as a capacity"),
        (["--time-limit", "-1"], {}, "time limit"),
        (["-o", "absent/out.csv"], {}, "there is no folder absent"),
        (["--html", "."], {}, "it is a folder"),
        (["-o", "./in.csv"], {}, "would overwrite in.csv"),
        (["-o", "out", "--html", "out"], {}, "would overwrite out"),
    ],
)
def test_bad_input_is_status_2_with_one_message(pack, tmp_path, arguments, options, message):
    status, output, errors = pack(*arguments, **options)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert (tmp_path / "in.csv").read_text().startswith(PROBLEM)


def test_the_page_holds_its_data_as_text_and_loads_nothing(pack, tmp_path):
    assert pack("--html", "out.html", content=f"id,lower,upper,size\n{MARKUP},0,{2**60 + 1},4\n")[0] == 0
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    assert data == {"label": [MARKUP], "lower": [0], "upper": [str(2**60 + 1)], "size": [4], "offset": [0]}
    assert not re.search(r"<b id|\b(src|href)=|https?:", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_hover_zoom_and_search_in_a_browser(pack, tmp_path):
    assert (
        pack("--html", "out.html", content=f"id,lower,upper,size\n{MARKUP},0,90,64\nlate,90,100,64\n")[0] == 0
    )
    user = """<script>
        const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
        const middle = { clientX: box.left + box.width / 2, clientY: box.top + box.height / 2 };
        const firstLine = () => document.querySelector("[role=tooltip]").textContent.split("\\n")[0];
        canvas.dispatchEvent(new PointerEvent("pointermove", middle));
        const hovered = firstLine();
        canvas.dispatchEvent(new WheelEvent("wheel", { ...middle, deltaY: -200 }));
        const zoomed = map.view.length < map.whole.length;
        element("search").value = "LAT";
        element("search").dispatchEvent(new Event("input"));
        element("controls").requestSubmit();
        document.title = JSON.stringify([hovered, zoomed, firstLine(), element("bold")]);
    </script>"""
    page = tmp_path / "out.html"
    page.write_text(page.read_text(encoding="utf-8") + user, encoding="utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path / 'profile'}", "dump-dom"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *(f"--{flag}" for flag in flags), page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    title = html.unescape(re.search("<title>(.*?)</title>", shown)[1])
    assert json.loads(title) == [MARKUP, True, "late", None]


def test_torch_is_not_imported(tmp_path):
    (tmp_path / "in.csv").write_text(PROBLEM)
    command = [sys.executable, "-X", "importtime", "-m", "lastuse", "pack", "in.csv", "--html", "out.html"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "jinja2" in imported
    assert "torch" not in imported
