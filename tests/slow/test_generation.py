"""SmolLM2-135M-Instruct from Hugging Face, with its cache as state."""

from examples import generate


def test_the_example_gives_pytorchs_greedy_tokens(tmp_path, capsys):
    assert generate.main(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", "What is a kiln used for?", 40, None)
    assert len(capsys.readouterr().out.split()) > 25
