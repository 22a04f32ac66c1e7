from pathlib import Path

import pytest
import torch

from lit_optim.cli import main
from lit_optim.errors import InputError
from lit_optim.generation import generate
from lit_optim.models.gpt import GPT
from lit_optim.models.gpt import exporting as gpt
from lit_optim.models.peptide import exporting as peptide
from lit_optim.models.peptide.decoding import decode
from lit_optim.models.peptide.simulator import CURRICULUM, Simulator
from lit_optim.shipping import graphs
from lit_optim.training.loading import seeded_generator

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
PROMPTS = [[3, 4, 5, 6, 7], [8], [9, 10, 11]]


def random_gpt(architecture):
    model = GPT(1, 32, 4, 2, vocab_size=280, context=24, architecture=architecture).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


@pytest.mark.parametrize("architecture", ["modern", "classic"])
@pytest.mark.parametrize("in_onnx", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gpts_graph_decodes_as_the_model_does(architecture, in_onnx):
    model = random_gpt(architecture)
    graph = gpt.graph(model.network)
    if in_onnx:
        graphs.write(graph, Path("gpt.onnx"))
        assert str(Path(gpt.__file__).parent).encode() not in Path("gpt.onnx").read_bytes()
    runner = graphs.Session(Path("gpt.onnx")) if in_onnx else graph.run
    exported = gpt.ExportedGPT(runner, model.network.shape, [])
    options = {"stop_tokens": list(range(20)), "pad_token": 0, "return_log_probs": True}
    expected = generate(model, PROMPTS, **options)
    for extra in ({}, {"draft": model}, {"use_cache": False}):
        actual = generate(exported, PROMPTS, **options, **extra)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_int8_is_close_and_cached_by_the_weights():
    model, tokens = random_gpt("modern"), torch.tensor(PROMPTS[:1])
    for _ in range(2):
        for _ in range(2):
            error = (gpt.in_int8(model)(tokens) - model(tokens)).abs().max()
            assert 0 < error < 0.05 * model(tokens).abs().max()
        model.network.head.weight.data.neg_()
    assert len(list(Path("cache").rglob("*.onnx"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["peptide_quick", "peptide_noisy"])
def test_an_exported_sequencer_gives_the_models_answers(recipe, capsys, monkeypatch):
    main(["fit", "--config", recipe, "--trainer.max_steps=20", "--data.eval_size=16"])
    main(["export", "--ckpt_path", LAST, "--output", "my ónnx", "--int8"])
    assert "sequence accuracy" in capsys.readouterr().out
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    files = [file for file in Path("my ónnx").glob("*.onnx") if "int8" not in file.name]
    runners = {file.stem: graphs.Session(file) for file in files}
    kind = peptide.LadderSequencer if "begin" in runners else peptide.PeptideSequencer
    model = kind.restored(torch.load(LAST)).eval()
    spectra = Simulator(model.table, model.preprocessing)(CURRICULUM[-1], 48, seeded_generator(0))[
        0
    ]
    spectra.precursor_mass[0] = 20_000
    for rows in (slice(None), slice(1)):
        part = type(spectra)(*(column[rows] for column in spectra))
        actual = peptide.sequence(runners, peptide.raw(part))
        with torch.no_grad():
            if "begin" in runners:
                expected = model.sequence(part)
            else:
                expected = decode(model(part)[-1], part.precursor_mass, model.table)
        assert torch.equal(actual["tokens"], expected.tokens)
        torch.testing.assert_close(actual["score"], expected.score, atol=5e-3, rtol=0)


@pytest.mark.slow
def test_a_graph_that_disagrees_is_refused():
    linear = torch.nn.Linear(2, 2)
    examples = [{"x": torch.ones(3, 2)}]

    def run(inputs):
        return {"y": linear(inputs["x"]) + (0.1 if torch.compiler.is_exporting() else 0)}

    with pytest.raises(InputError, match="y differs"):
        graphs.write(graphs.Graph(linear, run, examples, {"x": ("batch",)}), Path("a.onnx"))
