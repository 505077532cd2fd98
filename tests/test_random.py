"""Random operators: their distributions, when they draw afresh, and when they draw the same."""

import math

import numpy as np
import pytest

from kit import DEVICE, floats, gaussian, kiln_json, make_model, run, run_batches, save_batches, save_model, unsanitized

COUNT = 40000


def distance_from(cdf, samples):
    """Kolmogorov and Smirnov's statistic, scaled so that true samples pass 1.95 once in a thousand."""
    ordered = np.sort(samples.ravel().astype(float))
    return np.abs(cdf(ordered) - np.arange(ordered.size) / ordered.size).max() * math.sqrt(ordered.size)


def are_independent(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / math.sqrt(a.size)


@pytest.mark.parametrize(("name", "number"), [("float", 1), ("double", 11), ("float16", 10)])
def test_normal_and_uniform_numbers_have_their_distributions(name, number):
    model = make_model(f"""(float[{COUNT}] x) => ({name}[A,B] n, {name}[N] m, {name}[N] u, {name}[N] v) {{
        n = RandomNormal<shape=[200,200], dtype={number}>()
        m = RandomNormalLike<mean=3.0, scale=2.0, dtype={number}>(x)
        u = RandomUniform<shape=[{COUNT}], dtype={number}>()
        v = RandomUniformLike<low=-2.0, high=6.0, dtype={number}>(x) }}""")
    drawn = run(model, {"x": gaussian(COUNT)})
    normal = np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)
    assert distance_from(normal, drawn["n"]) < 1.95
    assert distance_from(normal, (drawn["m"] - 3) / 2) < 1.95
    assert distance_from(lambda x: x, drawn["u"]) < 1.95
    assert distance_from(lambda x: (x + 2) / 8, drawn["v"]) < 1.95
    assert drawn["u"].min() >= 0 and drawn["u"].max() < 1 and drawn["v"].max() < 6
    assert are_independent(drawn["n"], drawn["m"]) and are_independent(drawn["u"][1:], drawn["u"][:-1])


def test_choices_follow_their_chances():
    model = make_model(f"""(float[N,4] chances, float[2,5] logits) => (bool[N,4] heads, int64[2,N] classes) {{
        heads = Bernoulli<dtype=9>(chances)  classes = Multinomial<sample_size={COUNT}, dtype=7>(logits) }}""")
    chances, shares = floats(0, 0.1, 0.7, 1), np.array([[0, 0.5, 0, 0.5, 0], [0.1, 0.2, 0.3, 0.15, 0.25]], np.float32)
    with np.errstate(divide="ignore"):
        drawn = run(model, {"chances": np.tile(chances, (COUNT, 1)), "logits": np.log(shares) + 200})
    np.testing.assert_allclose(drawn["heads"].mean(0), chances, 0.05)
    np.testing.assert_allclose([np.bincount(row, minlength=5) / COUNT for row in drawn["classes"]], shares, 0.05)


def test_dropout_draws_only_while_it_trains():
    model = make_model(
        "(float[N] x, float ratio, bool trains) => (float[N] y, bool[N] kept) { y, kept = Dropout(x, ratio, trains) }"
    )
    x = gaussian(COUNT)
    training, serving = run_batches(
        model, [{"x": x, "ratio": np.float32(0.75), "trains": np.array(flag)} for flag in (True, False)]
    )
    assert abs(training["kept"].mean() - 0.25) < 0.01
    np.testing.assert_allclose(training["y"], 4 * x * training["kept"], 1e-6)
    np.testing.assert_array_equal(serving["y"], x)


NOISY = make_model(
    "(float[N,64] x) => (float[N,64] y) { p = MatMul(x, w)  n = RandomNormalLike(p)  s = Add(p, n)  y = MatMul(s, w) }",
    {"w": gaussian(64, 64, scale=0.1)},
)
SILENCE = {"x": np.zeros((64, 64), np.float32)}


def test_each_run_draws_afresh_and_a_seed_repeats_them():
    first, second = run_batches(NOISY, [SILENCE] * 2)
    assert are_independent(first["y"], second["y"])
    np.testing.assert_array_equal(run(NOISY, SILENCE)["y"], first["y"])
    assert are_independent(run(NOISY, SILENCE, "--seed", 7)["y"], first["y"])


@unsanitized
def test_the_contexts_of_an_engine_never_draw_the_same(tmp_path):
    import kiln as package  # which loads the library

    engine = package.load(save_model(NOISY, tmp_path / "noisy.onnx"), device=DEVICE)
    one, other = engine.create_context(), engine.create_context()
    assert len({context.run(SILENCE)["y"].tobytes() for context in (one, other, one, other)}) == 4


@pytest.mark.parametrize("turns", ["few", "given"])
def test_each_turn_of_a_loop_draws_afresh(turns):
    model = make_model(
        f"""(int64 given) => (float[3,3,N] y) {{
        y = Loop<body = outer (int64 i, bool a) => (bool b, float[3,N] rows) {{ b = Identity(a)
            rows = Loop<body = inner (int64 j, bool c) => (bool d, float[N] row) {{
                d = Identity(c)  row = RandomUniform<shape=[100], seed=1.0>() }}>({turns}, yes) }}>({turns}, yes) }}""",
        {"few": np.array(3), "yes": np.array(True)},
    )
    assert len(np.unique(run(model, {"given": np.array(3)})["y"].reshape(9, 100), axis=0)) == 9


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_check_replays_the_noise(precision, tmp_path):
    data = save_batches([{"x": gaussian(64, 64, seed=seed)} for seed in range(4)], tmp_path / "data")
    model = save_model(NOISY, tmp_path / "noisy.onnx")
    report = kiln_json("build", model, "--precision", precision, "--data", data, "-o", tmp_path / "noisy.kiln")
    assert report["check"]["passed"]
    first, second = run_batches(tmp_path / "noisy.kiln", [SILENCE] * 2)
    assert are_independent(first["y"], second["y"])
