#include "cpu/sampling.h"

#include <string.h>

#include "cpu/bands.h"

enum { LONGEST_RUN = 256 };

/* Neighbours that share their place, as channels do, share the search for its corners. */
void sample_row(const Step *step, const char *first, int64_t stride, const float *y, const float *x, float *out,
                int64_t count)
{
    static const float zero = 0;
    const int size = dtype_size(step->type);
    memset(out, 0, count * sizeof *out);
    for (int64_t at = 0, run; at < count; at += run) {
        const int64_t longest = min_i64(count - at, LONGEST_RUN);
        run = 1;
        while (run < longest && y[at + run] == y[at] && x[at + run] == x[at])
            run++;
        Corner corners[4];
        find_corners(&step->plane, y[at], x[at], corners);
        for (const Corner *corner = corners; corner < corners + 4; corner++) {
            float converted[LONGEST_RUN];
            const float *values = &zero;
            int64_t apart = 0;
            if (corner->is_inside && step->type == KILN_F32) {
                values = (const float *)first + at * stride + corner->offset;
                apart = stride;
            } else if (corner->is_inside) {
                convert_row(converted, first + (at * stride + corner->offset) * size, step->type, stride, run);
                values = converted;
                apart = 1;
            }
            for (int64_t i = 0; i < run; i++)
                out[at + i] += corner->weight * values[i * apart];
        }
    }
}
