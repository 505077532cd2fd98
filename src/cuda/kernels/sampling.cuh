/* Bilinear interpolation, as primitives/planes.c defines it. */
#pragma once

/* One axis of a plane. In pixels, a place is coordinate * scale + shift. */
struct PlaneAxis {
    Index extent, stride;
    float scale, shift;
};

/* The two pixels beside a place. One that is outside has the offset of the first pixel, so its load needs no branch. */
struct Sides {
    Index offsets[2];
    float weights[2];
    bool are_inside[2];

    DEVICE Sides(const PlaneAxis &axis, float coordinate)
    {
        const float place = fmaf(coordinate, axis.scale, axis.shift), low = floorf(place);
        const int first = fminf(fmaxf(low, -2), 0x1p30F);
        weights[1] = place - low;
        weights[0] = 1 - weights[1];
        EACH(i, 2) {
            are_inside[i] = is_below(first + i, axis.extent);
            offsets[i] = are_inside[i] ? (first + i) * axis.stride : 0;
        }
    }
};

/* At one place, in the N planes that start side by side from `at`. */
template <class T, int N>
DEVICE void sample_run(float *sums, const char *base, Index at, const PlaneAxis &down, const PlaneAxis &across, float y,
                       float x)
{
    const Sides rows(down, y), columns(across, x);
    EACH(corner, 4) {
        const int row = corner / 2, column = corner % 2;
        Run<T, N> run = load_run<T, N>(base, at + rows.offsets[row] + columns.offsets[column]);
        EACH(i, run.WORDS)
            run.words[i] = rows.are_inside[row] && columns.are_inside[column] ? run.words[i] : 0;
        EACH(e, N)
            sums[e] = fmaf(rows.weights[row] * columns.weights[column], run[e], corner ? sums[e] : 0);
    }
}
