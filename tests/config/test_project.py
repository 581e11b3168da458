import pytest

from gradconf import ConfigError
from gradconf.config.project import find_project


def test_a_table_with_a_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(b"\xef\xbb\xbf[tool.gradconf]\r\nstrict = true\r\n")
    assert find_project(tmp_path).layers[0].values == {"strict": True}


@pytest.mark.parametrize(
    "name", ["tool.GradConf", "Tool.gradconf", "tools.gradconf", "tool.grad-conf", "gradconf"]
)
def test_a_misspelt_table_is_an_error(tmp_path, name):
    (tmp_path / "pyproject.toml").write_text(f"[{name}]\nstrict = true")
    with pytest.raises(ConfigError, match=rf"\[{name}\] is not read. Write \[tool.gradconf\]"):
        find_project(tmp_path)


def test_other_tables_may_mention_gradconf(tmp_path):
    text = "[dependency-groups]\ngradconf = []\n[tool.uv.sources.gradconf]\npath = '.'"
    (tmp_path / "pyproject.toml").write_text(text)
    assert not find_project(tmp_path).layers
