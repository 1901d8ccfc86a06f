import pytest

import lastuse
from lastuse.diagnose.unread.allow import from_argument, from_project


@pytest.mark.parametrize(
    "text",
    [
        '[tool.lastuse]\nallow = { "Scale.*" = "read on CUDA" }',
        '\ufeff[tool.lastuse.allow]\r\n"Scale.*" = "read on CUDA"\r\n',
        '[[tool.lastuse.allow]]\nname = "Scale.*"\nreason = "read on CUDA"',
    ],
)
def test_the_nearest_pyproject_is_read(tmp_path, text):
    (tmp_path / "pyproject.toml").write_bytes(text.encode())
    (entry,) = from_project(tmp_path / "src" / "deep")
    assert (entry.covers("Scale.b"), entry.covers("Other.b"), entry.reason) == (True, False, "read on CUDA")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('allow = ["Scale.b"]', "'Scale.b' needs a reason"),
        ('allow = { "Scale.b" = " " }', "'Scale.b' needs a reason"),
        ('allow = [{ reason = "why" }]', "has no pattern"),
        ('allow = { Scale.b = "why" }', "put quotes around"),
        ('allow = "Scale.b"', "must map each pattern"),
        ("alow = {}", "only the key allow"),
        ("allow = {", "cannot read"),
    ],
)
def test_a_bad_list_is_refused(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.lastuse]\n{text}")
    with pytest.raises(lastuse.FormatError, match=message):
        from_project(tmp_path)


@pytest.mark.parametrize("allow", [{"Scale.b": ""}, {"Scale.b": None}, [3], 3, [""]])
def test_a_bad_argument_is_refused(allow):
    with pytest.raises(lastuse.Error, match="allow"):
        from_argument(allow)


def test_one_pattern_is_not_split_into_letters():
    assert [entry.pattern for entry in from_argument("Scale.*")] == ["Scale.*"]
