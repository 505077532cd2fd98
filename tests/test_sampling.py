"""GridSample, alone and as deformable attention is exported."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from kit import assert_close, assert_matches_referee, gaussian, kiln, kiln_json, make_model, referee, run, save_model


def kernels(path):
    return kiln_json("inspect", path, "--target", "sm_90a")["kernels"]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligns", [0, 1])
def test_a_sampled_image_of_any_size(padding, aligns):
    node = f'y = GridSample<padding_mode="{padding}", align_corners={aligns}>(x, grid)'
    model = make_model(f"(float[2,C,H,W] x, float[2,4,5,2] grid) => (float[2,C,4,5] y) {{ {node} }}")
    grid = gaussian(2, 4, 5, 2)
    grid[0, 0, :3] = [[-1, 1], [1, -1], [5, 0]]
    for shape in ((3, 6, 7), (1, 2, 9), (2, 40, 50)):
        assert_matches_referee(model, {"x": gaussian(2, *shape), "grid": grid})


def test_places_that_are_huge_or_not_numbers():
    model = make_model("(float[1,2,3,3] x, float[1,1,4,2] grid) => (float[1,2,1,4] y) { y = GridSample(x, grid) }")
    grid = np.array([[1e30, 0], [0, -1e30], [np.nan, 0], [0, 0]], np.float32).reshape(1, 1, 4, 2)
    x = np.full((1, 2, 3, 3), 5, np.float32)
    x[:, :, 0, 0] = np.inf
    np.testing.assert_array_equal(run(model, {"x": x, "grid": grid})["y"][0, 0, 0], [0, 0, np.nan, 5])


@pytest.mark.parametrize("joined", range(4))
@pytest.mark.parametrize("summed", [[1], [3], [2, 3]])
def test_samples_that_are_joined_and_summed_along_any_axes(joined, summed):
    model = make_model(
        f"""(float[2,3,4,5] a, float[2,3,6,2] b, float[2,2,4,2] grid) => (float[] y) {{
            p = GridSample(a, grid)  q = GridSample(b, grid)  c = Concat<axis={joined}>(p, q)  s = Mul(c, two)
            y = ReduceSum(s, axes) }}""",
        {"axes": np.array(summed), "two": np.float32(2)},
    )
    assert_matches_referee(model, {"a": gaussian(2, 3, 4, 5), "b": gaussian(2, 3, 6, 2), "grid": gaussian(2, 2, 4, 2)})


def test_neighbours_of_samples_compile_and_stay_apart(tmp_path):
    """Two samples that differ only in their coordinates' meaning, beside a small reduction."""
    model = make_model(
        """(float[2,1,4,5] x, float[2,3,3,2] grid, float[6,8] z) => (float[] a, float[] b, float[] c) {
            a = GridSample(x, grid)  b = GridSample<align_corners=1>(x, grid)  c = Softmax(z) }"""
    )
    inputs = {"x": gaussian(2, 1, 4, 5), "grid": gaussian(2, 3, 3, 2, scale=0.5), "z": gaussian(6, 8)}
    assert_matches_referee(model, inputs)
    kiln("build", save_model(model, tmp_path / "model.onnx"), "--target", "sm_90a", "-o", tmp_path / "model.kiln")


def test_a_lookup_in_one_channel_is_one_kernel(tmp_path):
    text = "(float[64,1,8,8] x, float[64,9,9,2] grid) => (float[64,1,9,9] y) { y = GridSample(x, grid) }"
    assert len(kernels(save_model(make_model(text), tmp_path / "lookup.onnx"))) == 1


class DeformableAttention(torch.nn.Module):
    HEADS, WIDTH, LEVELS = 2, 8, ((6, 5), (3, 4), (1, 2))

    def __init__(self, points):
        super().__init__()
        self.points = points
        self.project = torch.nn.Linear(self.HEADS * self.WIDTH, self.HEADS * self.WIDTH)

    def forward(self, values, places, weights):
        batch, queries = places.shape[:2]
        images = values.split([height * width for height, width in self.LEVELS], 1)
        samples = []
        for image, size, grid in zip(images, self.LEVELS, places.split(self.points, 3), strict=True):
            image = image.flatten(2).transpose(1, 2).reshape(batch * self.HEADS, self.WIDTH, *size)
            samples.append(functional.grid_sample(image, grid.transpose(1, 2).flatten(0, 1), align_corners=False))
        weights = weights.transpose(1, 2).reshape(batch * self.HEADS, 1, queries, -1)
        sums = (torch.cat(samples, -1) * weights).sum(-1).view(batch, -1, queries)
        return self.project(sums.transpose(1, 2))


@pytest.mark.parametrize(("batch", "points"), [(1, [4, 4, 4]), (3, [3, 6, 2])])
def test_deformable_attention_is_one_map(batch, points, tmp_path):
    inputs = {
        "values": gaussian(batch, 44, 2, 8),
        "places": gaussian(batch, 7, 2, sum(points), 2, scale=0.7),
        "weights": gaussian(batch, 7, 2, sum(points)),
    }
    path = tmp_path / "attention.onnx"
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(DeformableAttention(points), arguments, path, input_names=list(inputs), dynamo=False)
    assert [kernel["kind"] for kernel in kernels(path)] == ["map", "matmul"]
    assert_close(run(path, inputs), referee(path, inputs), 1e-5)
