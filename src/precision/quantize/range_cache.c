#include "precision/quantize/range_cache.h"

#include <inttypes.h>
#include <string.h>

#include "base/file.h"
#include "graph/hash.h"

Status range_cache_path(Arena *arena, const Model *model, const Sites *sites, const Quantization *how,
                        const Samples *samples, const char **path, Error *err)
{
    enum { METHOD = 1 }; /* counts the changes to how ranges are found */
    if (!(*path = cache_folder(arena)))
        return KILN_OK;
    Text text = text_create(arena);
    text_format(&text, "%d %d %a %a %d\n", METHOD, how->fitting.calibrator, how->percentile, how->fitting.smoothing,
                how->is_asymmetric);
    for (const Site *site = sites->items; site < sites->items + sites->count; site++) {
        text_format(&text, "%d", site->is_enabled + 2 * site->has_axis + 4 * (int)site->smoothing);
        const Fitting *own = fitting_for(how, site);
        if (site->is_enabled &&
            (own->calibrator != how->fitting.calibrator || own->smoothing != how->fitting.smoothing))
            text_format(&text, "(%d %a)", own->calibrator, own->smoothing);
    }
    if (how->validates_smoothing)
        text_format(&text, " validated");
    uint64_t hash = model_hash(arena, model, text.chars);
    for (int i = 0; i < samples_count(samples); i++) {
        Arena *scratch = arena_create(arena);
        Sample sample;
        TRY(samples_read(scratch, samples, i, &sample, err));
        for (int input = 0; input < samples->model->graph->inputs.count; input++)
            hash_tensor(&hash, &sample.inputs[input]);
        arena_destroy(scratch);
    }
    *path = arena_format(arena, "%s/%016" PRIx64 ".ranges.npz", *path, hash);
    return KILN_OK;
}

/* One FP32 array for each range, in order: its two ends, its means, its drifts, and its factors if it has any.
 * A last array has the noise of each. */
bool range_cache_read(Arena *arena, const char *path, const Ranges *ranges)
{
    NamedTensors arrays = {0};
    if (!path || npz_read(arena, path, DEFAULT_BOUNDS.unpacked_bytes, &arrays, &(Error){0}) != KILN_OK ||
        arrays.count != ranges->count + 1)
        return false;
    const Tensor *noise = &arrays.items[ranges->count].tensor;
    if (shape_count(&noise->shape) != ranges->count)
        return false;
    for (int i = 0; i < ranges->count; i++) {
        const int64_t count = shape_count(&arrays.items[i].tensor.shape) - 2, channels = ranges->items[i]->channels;
        if (count != 2 * channels && count != 3 * channels)
            return false;
    }
    for (int i = 0; i < ranges->count; i++) {
        Range *range = ranges->items[i];
        const Tensor array = tensor_convert(arena, &arrays.items[i].tensor, KILN_F32);
        float *numbers = array.data;
        range->noise = (float)tensor_get(noise, i);
        range->lowest = numbers[0];
        range->highest = numbers[1];
        range->means = numbers + 2;
        range->drifts = range->means + range->channels;
        range->factors = shape_count(&array.shape) > 2 + 2 * range->channels ? range->drifts + range->channels : NULL;
    }
    return true;
}

void range_cache_write(Arena *arena, const char *path, const Ranges *ranges)
{
    NamedTensors arrays = {0};
    Tensor noise = tensor_create(arena, KILN_F32, &SHAPE(ranges->count));
    for (int i = 0; i < ranges->count; i++) {
        const Range *range = ranges->items[i];
        const Tensor array = tensor_create(arena, KILN_F32, &SHAPE(2 + range->channels * (range->factors ? 3 : 2)));
        float *numbers = array.data;
        tensor_set(&noise, i, range->noise);
        numbers[0] = range->lowest;
        numbers[1] = range->highest;
        memcpy(numbers + 2, range->means, range->channels * sizeof(float));
        memcpy(numbers + 2 + range->channels, range->drifts, range->channels * sizeof(float));
        if (range->factors)
            memcpy(numbers + 2 + 2 * range->channels, range->factors, range->channels * sizeof(float));
        PUSH(arena, arrays, (NamedTensor){arena_format(arena, "%d", i), array});
    }
    PUSH(arena, arrays, (NamedTensor){"noise", noise});
    if (path && folder_create(arena, cache_folder(arena), &(Error){0}) == KILN_OK)
        npz_write(arena, path, arrays.items, arrays.count, &(Error){0});
}
