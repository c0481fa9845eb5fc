"""The `chat` command shows reasoning apart from the answer."""

import io
import json

from forest_jax.cli.main import main
from tests.tiny import TEMPLATE


def test_only_the_answer_goes_to_standard_output(tiny, tmp_path, monkeypatch, capsys):
    (tmp_path / "thinks.jinja").write_text(TEMPLATE + "<think>")
    form = {"grammar": 'start: "Pondering</think>Yes"', "enable_in_reasoning": True}
    settings = [f"chat.template_file={tmp_path / 'thinks.jinja'}", f"sampling.structured_outputs={json.dumps(form)}"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    assert main(["chat", "--model", tiny, "--drafter", "none", *settings]) == 0
    out, err = capsys.readouterr()
    assert out == "Yes\n"
    assert "Pondering\n" in err
