#include "options/setters.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/onnx.h"

/* ---- Values ---- */

/* Which of the words in "a|b|c". */
static Status parse_choice(const char *text, const char *choices, int *choice, Error *err)
{
    *choice = 0;
    for (const char *word = choices; *word; word += *word == '|', ++*choice) {
        const size_t length = strcspn(word, "|");
        if (strlen(text) == length && !strncmp(text, word, length))
            return KILN_OK;
        word += length;
    }
    return fail(err, KILN_BAD_USAGE, "it takes one of %s", choices);
}

static Status parse_number(const char *text, const char **rest, double lowest, double highest, double *number,
                           Error *err)
{
    char *end;
    *number = strtod(text, &end);
    if (end == text || (!rest && *end) || !(*number >= lowest && *number <= highest))
        return fail(err, KILN_BAD_USAGE, "it takes a number from %g to %g", lowest, highest);
    if (rest)
        *rest = end;
    return KILN_OK;
}

static Status parse_whole(const char *text, int lowest, int highest, int *whole, Error *err)
{
    double number;
    if (parse_number(text, NULL, lowest, highest, &number, err) != KILN_OK || number != floor(number))
        return fail(err, KILN_BAD_USAGE, "it takes a whole number from %d to %d", lowest, highest);
    *whole = (int)number;
    return KILN_OK;
}

static Status parse_shape(const char *text, Shape *shape, Error *err)
{
    *shape = (Shape){0};
    for (const char *at = strcmp(text, "scalar") != 0 ? text : ""; *at;) {
        char *end;
        shape->dims[shape->rank++] = strtoll(at, &end, 10);
        if (end == at || (*end && (*end != 'x' || !end[1])) || shape->rank > MAX_MODEL_RANK || !shape_is_valid(shape))
            return fail(err, KILN_BAD_USAGE, "\"%s\" is not a shape such as 1x3x224x224", text);
        at = end + (*end == 'x');
    }
    return KILN_OK;
}

/* Reads "name:1x3x224x224,other:...". */
static Status shapes_parse(Arena *arena, const char *text, NamedShapes *shapes, Error *err)
{
    *shapes = (NamedShapes){0};
    char *rest = arena_string(arena, text);
    for (char *item; (item = strsep(&rest, ","));) {
        char *colon = strrchr(item, ':');
        if (colon)
            *colon = '\0';
        const size_t length = strlen(item);
        if (length > 1 && item[0] == '\'' && item[length - 1] == '\'')
            item++ [length - 1] = '\0';
        NamedShape named = {colon ? item : ""};
        TRY(parse_shape(colon ? colon + 1 : item, &named.shape, err));
        PUSH(arena, *shapes, named);
    }
    return KILN_OK;
}

/* ---- Setters ---- */

Status set_text(const Setting *s, Error *err)
{
    *(const char **)s->field = arena_string(s->settings->arena, s->text);
    return *s->text ? KILN_OK : fail(err, KILN_BAD_USAGE, "it cannot be empty");
}

Status set_switch(const Setting *s, Error *err)
{
    int choice;
    TRY(parse_choice(s->text, "false|true", &choice, err));
    *(bool *)s->field = choice;
    return KILN_OK;
}

Status set_choice(const Setting *s, Error *err)
{
    return parse_choice(s->text, s->choices, s->field, err);
}

Status set_percentile(const Setting *s, Error *err)
{
    s->settings->lowering.quantization.fitting.calibrator = BY_PERCENTILE;
    return parse_number(s->text, NULL, 50, 100, s->field, err);
}

Status set_share(const Setting *s, Error *err)
{
    return parse_number(s->text, NULL, 0, 1, s->field, err);
}

Status set_held_out_share(const Setting *s, Error *err)
{
    return parse_number(s->text, NULL, 0, 0.5, s->field, err);
}

Status set_target(const Setting *s, Error *err)
{
    TRY(parse_choice(s->text, s->choices, &(int){0}, err));
    return set_text(s, err);
}

Status set_precision(const Setting *s, Error *err)
{
    TRY(parse_choice(s->text, s->choices, &(int){0}, err));
    s->settings->wants_tf32 = !strcmp(s->text, "tf32");
    s->settings->mixes = !strcmp(s->text, "auto");
    s->settings->lowering.precision = s->settings->wants_tf32 ? KILN_F32 : type_named(s->text);
    return KILN_OK;
}

Status set_type(const Setting *s, Error *err)
{
    *(DType *)s->field = type_named(s->text);
    return parse_choice(s->text, s->choices, &(int){0}, err);
}

Status set_amount(const Setting *s, Error *err)
{
    return parse_number(s->text, NULL, 0, INFINITY, s->field, err);
}

Status set_count(const Setting *s, Error *err)
{
    return parse_whole(s->text, 1, INT32_MAX, s->field, err);
}

Status set_seed(const Setting *s, Error *err)
{
    return parse_whole(s->text, 0, INT32_MAX, s->field, err);
}

Status set_opset(const Setting *s, Error *err)
{
    return parse_whole(s->text, 1, ONNX_NEWEST_OPSET, s->field, err);
}

/* With K, M or G after it, in powers of 1024. */
Status set_bytes(const Setting *s, Error *err)
{
    static const char units[] = "KMG";
    double number;
    const char *rest;
    TRY(parse_number(s->text, &rest, 1e-9, 1e15, &number, err));
    const char *unit = *rest ? strchr(units, toupper((unsigned char)*rest)) : NULL;
    if (*rest && (!unit || (rest[1] && strcasecmp(rest + 1, "B") != 0 && strcasecmp(rest + 1, "iB") != 0)))
        return fail(err, KILN_BAD_USAGE, "it takes a number of bytes, such as 4096 or 512M");
    *(int64_t *)s->field = (int64_t)fmin(1e18, ceil(ldexp(number, unit ? 10 * (int)(unit - units + 1) : 0)));
    return KILN_OK;
}

Status add_pattern(const Setting *s, Error *err)
{
    Names *names = s->field;
    PUSH(s->settings->arena, *names, arena_string(s->settings->arena, s->text));
    return *s->text ? KILN_OK : fail(err, KILN_BAD_USAGE, "it cannot be empty");
}

Status add_words(const Setting *s, Error *err)
{
    char *rest = arena_string(s->settings->arena, s->text);
    for (const char *word; (word = strsep(&rest, ","));)
        TRY(add_pattern(&(Setting){s->settings, s->field, word}, err));
    return KILN_OK;
}

Status add_choices(const Setting *s, Error *err)
{
    char *rest = arena_string(s->settings->arena, s->text);
    for (const char *word; (word = strsep(&rest, ","));)
        TRY(parse_choice(word, s->choices, &(int){0}, err));
    return add_words(s, err);
}

Status set_device(const Setting *s, Error *err)
{
    Settings *settings = s->settings;
    settings->device = strcmp(s->text, "cpu") != 0 ? CUDA_DEVICE : CPU_DEVICE;
    settings->ordinal = 0;
    if (!strncmp(s->text, "cuda:", 5))
        return parse_whole(s->text + 5, 0, 1023, &settings->ordinal, err);
    return parse_choice(s->text, "cpu|cuda", &(int){0}, err);
}

Status set_small_count(const Setting *s, Error *err)
{
    return parse_whole(s->text, 1, 1024, s->field, err);
}

Status set_rank(const Setting *s, Error *err)
{
    return parse_whole(s->text, 1, MAX_MODEL_RANK, s->field, err);
}

Status set_seconds(const Setting *s, Error *err)
{
    return parse_number(s->text, NULL, 0, 86400, s->field, err);
}

Status set_shapes(const Setting *s, Error *err)
{
    return shapes_parse(s->settings->arena, s->text, s->field, err);
}

Status add_route(const Setting *s, Error *err)
{
    s->settings->route = arena_format(s->settings->arena, "%s %s", s->settings->route, s->text);
    return route_parse(&(Route){0}, s->text, err);
}

Status set_effort(const Setting *s, Error *err)
{
    TRY(parse_choice(s->text, s->choices, &(int){0}, err));
    return add_route(&(Setting){s->settings, .text = arena_format(s->settings->arena, "-effort=%s", s->text)}, err);
}

Status add_limit(const Setting *s, Error *err)
{
    return limits_parse(s->settings->arena, s->field, s->text, err);
}

Status set_size(const Setting *s, Error *err)
{
    Shape size;
    if (parse_shape(s->text, &size, err) != KILN_OK || size.rank < 1 || size.rank > 2 || !shape_count(&size) ||
        shape_count(&size) > 1 << 28 || size.dims[0] > 1 << 14)
        return fail(err, KILN_BAD_USAGE, "it takes a height and a width, such as 480x640");
    s->settings->photo.height = (int)size.dims[0];
    s->settings->photo.width = (int)size.dims[size.rank - 1];
    return KILN_OK;
}

Status set_scale(const Setting *s, Error *err)
{
    double above, below = 1;
    const char *rest;
    TRY(parse_number(s->text, &rest, -1e9, 1e9, &above, err));
    if (*rest)
        TRY(parse_number(rest + (*rest == '/'), NULL, 1e-9, 1e9, &below, err));
    *(float *)s->field = (float)(above / below);
    return KILN_OK;
}

Status set_channels(const Setting *s, Error *err)
{
    float *values = s->field;
    int count = 0;
    const char *rest = s->text;
    do {
        double number;
        TRY(parse_number(rest + (count > 0), &rest, values == s->settings->photo.std ? 1e-9 : -1e9, 1e9, &number, err));
        for (int i = count++; i < 3; i++)
            values[i] = (float)number;
    } while (*rest == ',' && count < 3);
    return *rest || count == 2 ? fail(err, KILN_BAD_USAGE, "it takes one number, or three with commas between")
                               : KILN_OK;
}
