/* The table of options, which the command's parser and help also read. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/settings.h"
#include "kiln/kiln.h"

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

Status shapes_parse(Arena *arena, const char *text, NamedShapes *shapes, Error *err)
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

/* ---- Setters. `field` is where the table says that the option lives. ---- */

typedef struct Setting {
    Settings *settings;
    void *field;
    const char *text, *choices;
} Setting;

static Status set_text(const Setting *s, Error *err)
{
    *(const char **)s->field = arena_string(s->settings->arena, s->text);
    return *s->text ? KILN_OK : fail(err, KILN_BAD_USAGE, "it cannot be empty");
}

static Status set_switch(const Setting *s, Error *err)
{
    int choice;
    TRY(parse_choice(s->text, "false|true", &choice, err));
    *(bool *)s->field = choice;
    return KILN_OK;
}

static Status set_choice(const Setting *s, Error *err)
{
    return parse_choice(s->text, s->choices, s->field, err);
}

static Status set_percentile(const Setting *s, Error *err)
{
    s->settings->quantization.calibrator = BY_PERCENTILE;
    return parse_number(s->text, NULL, 50, 100, s->field, err);
}

static Status set_share(const Setting *s, Error *err)
{
    return parse_number(s->text, NULL, 0, 1, s->field, err);
}

static Status set_target(const Setting *s, Error *err)
{
    TRY(parse_choice(s->text, s->choices, &(int){0}, err));
    return set_text(s, err);
}

static Status set_type(const Setting *s, Error *err)
{
    static const DType types[] = {KILN_F32, KILN_F16, KILN_BF16, KILN_E4M3, KILN_F32, KILN_I8};
    int choice;
    TRY(parse_choice(s->text, s->choices, &choice, err));
    *(DType *)s->field = types[choice];
    if (s->field == &s->settings->precision)
        s->settings->wants_tf32 = !strcmp(s->text, "tf32");
    return KILN_OK;
}

static Status set_device(const Setting *s, Error *err)
{
    Settings *settings = s->settings;
    settings->device = strcmp(s->text, "cpu") != 0 ? CUDA_DEVICE : CPU_DEVICE;
    settings->ordinal = 0;
    if (!strncmp(s->text, "cuda:", 5))
        return parse_whole(s->text + 5, 0, 1023, &settings->ordinal, err);
    return parse_choice(s->text, "cpu|cuda", &(int){0}, err);
}

static Status set_threads(const Setting *s, Error *err)
{
    return parse_whole(s->text, 1, 1024, s->field, err);
}

static Status set_seconds(const Setting *s, Error *err)
{
    return parse_number(s->text, NULL, 0, 86400, s->field, err);
}

static Status set_shapes(const Setting *s, Error *err)
{
    return shapes_parse(s->settings->arena, s->text, s->field, err);
}

static Status add_route(const Setting *s, Error *err)
{
    s->settings->route = arena_format(s->settings->arena, "%s %s", s->settings->route, s->text);
    return route_parse(&(Route){0}, s->text, err);
}

static Status set_effort(const Setting *s, Error *err)
{
    TRY(parse_choice(s->text, s->choices, &(int){0}, err));
    return add_route(&(Setting){s->settings, .text = arena_format(s->settings->arena, "-effort=%s", s->text)}, err);
}

static Status add_limit(const Setting *s, Error *err)
{
    return limits_parse(s->settings->arena, s->field, s->text, err);
}

static Status set_size(const Setting *s, Error *err)
{
    Shape size;
    if (parse_shape(s->text, &size, err) != KILN_OK || size.rank < 1 || size.rank > 2 || !shape_count(&size) ||
        shape_count(&size) > 1 << 28 || size.dims[0] > 1 << 14)
        return fail(err, KILN_BAD_USAGE, "it takes a height and a width, such as 480x640");
    s->settings->photo.height = (int)size.dims[0];
    s->settings->photo.width = (int)size.dims[size.rank - 1];
    return KILN_OK;
}

static Status set_scale(const Setting *s, Error *err)
{
    double above, below = 1;
    const char *rest;
    TRY(parse_number(s->text, &rest, -1e9, 1e9, &above, err));
    if (*rest)
        TRY(parse_number(rest + (*rest == '/'), NULL, 1e-9, 1e9, &below, err));
    *(float *)s->field = (float)(above / below);
    return KILN_OK;
}

static Status set_channels(const Setting *s, Error *err)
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

/* ---- The table ---- */

typedef struct Option {
    kiln_option_info info;
    Status (*set)(const Setting *setting, Error *err);
    size_t offset;
} Option;

#define ALL "build quantize repair run compare bench inspect"
#define READERS "build quantize repair run compare"
#define LOWERERS "build quantize repair"
#define AT(field) offsetof(Settings, field)

static const Option OPTIONS[] = {
    {{"precision", "fp32|fp16|bf16|fp8|tf32|int8", "Precision", LOWERERS,
      "What to compute in. Without it, build keeps the model's own types."},
     set_type,
     AT(precision)},
    {{"rest", "fp32|fp16|bf16", "Precision", LOWERERS,
      "The type of all that is not quantized: fp16 in build, and fp32 in quantize."},
     set_type,
     AT(rest)},
    {{"recipe", "NAME|FILE", "Precision", LOWERERS,
      "What to quantize: default, huggingface/vit/ptq/fp8, or a ModelOpt config in JSON."},
     set_text,
     AT(recipe)},
    {{"weight-scales", "per-channel|per-tensor", "Precision", LOWERERS, "The default is what the recipe says."},
     set_choice,
     AT(weight_scales)},
    {{"store-quantized", NULL, "Precision", "quantize repair",
      "Store weights in 8 bits, instead of floats behind Q and DQ."},
     set_switch,
     AT(quantization.stores_codes)},
    {{"calibrator", "mse|max|percentile|entropy", "INT8", LOWERERS,
      "Where to clip activations. The default is the least squared error."},
     set_choice,
     AT(quantization.calibrator)},
    {{"percentile", "X", "INT8", LOWERERS,
      "Clip at this percentile. For --calibrator percentile the default is 99.99."},
     set_percentile,
     AT(quantization.percentile)},
    {{"smoothing", "X", "INT8", LOWERERS, "How far to even out channels, from 0 to 1. The default is 0.65."},
     set_share,
     AT(quantization.smoothing)},
    {{"keep-biases", NULL, "INT8", LOWERERS, "Do not correct them for the rounding of weights."},
     set_switch,
     AT(quantization.keeps_biases)},
    {{"asymmetric", NULL, "INT8", "build quantize", "UINT8 activations with zero points, which TensorRT refuses."},
     set_switch,
     AT(quantization.is_asymmetric)},
    {{"tensorrt", NULL, "Checks", "inspect", "List what TensorRT would refuse, and exit with 3 if there is any."},
     set_switch,
     AT(checks_tensorrt)},
    {{"data", "PATH", "Data", READERS, "A .npy file, an .npz file keyed by input name, a photo, or a folder of them."},
     set_text,
     AT(data)},
    {{"validate", "PATH", "Data", LOWERERS, "Other data for the final check, never used to choose anything."},
     set_text,
     AT(validate)},
    {{"reference", "MODEL", "Data", LOWERERS, "Judge against this model instead of the one given."},
     set_text,
     AT(reference)},
    {{"max-error", "[OUTPUT:]METRIC=X", "Data", LOWERERS " compare",
      "A limit on rel, l0, l1, l2, linf, cos or top1. Repeatable, or none."},
     add_limit,
     AT(limits)},
    {{"scale", "X", "Photos", READERS, "Multiplies pixels of 0 to 255. The default is 1/255."},
     set_scale,
     AT(photo.scale)},
    {{"mean", "R,G,B", "Photos", READERS, "Subtracted after the scale."}, set_channels, AT(photo.mean)},
    {{"std", "R,G,B", "Photos", READERS, "Divides after the mean."}, set_channels, AT(photo.std)},
    {{"size", "HxW", "Photos", READERS, "The size to bring photos to, if the model does not fix it."}, set_size},
    {{"fit", "stretch|crop|letterbox|letterbox-corner", "Photos", READERS,
      "How to bring them to it. The default is stretch."},
     set_choice,
     AT(photo.fit)},
    {{"bgr", NULL, "Photos", READERS, "Blue first."}, set_switch, AT(photo.bgr)},
    {{"frames", NULL, "Photos", READERS,
      "Build the arithmetic above into the model, which then takes UINT8 RGB frames with the channels last."},
     set_switch,
     AT(takes_frames)},
    {{"shapes", "NAME:1x3x8x8,...", "Shapes", ALL, "The inputs' shapes. They may override a static export's."},
     set_shapes,
     AT(shapes)},
    {{"min-shapes", "SHAPES", "Shapes", ALL, "The smallest shapes to compile for."}, set_shapes, AT(min_shapes)},
    {{"opt-shapes", "SHAPES", "Shapes", ALL, "The shapes to time and to describe."}, set_shapes, AT(opt_shapes)},
    {{"max-shapes", "SHAPES", "Shapes", ALL, "The largest shapes to compile for."}, set_shapes, AT(max_shapes)},
    {{"profile", NULL, "Timing", "bench", "Time each kernel too."}, set_switch, AT(timing.profiles)},
    {{"warm-up", "SECONDS", "Timing", "bench", "The default is 1."}, set_seconds, AT(timing.warm_up)},
    {{"duration", "SECONDS", "Timing", "bench", "The default is 2."}, set_seconds, AT(timing.duration)},
    {{"device", "cuda[:N]|cpu", "Device", ALL, "The default is the GPU, if there is one."}, set_device},
    {{"threads", "N", "Device", ALL, "For the CPU. The default is all."}, set_threads, AT(threads)},
    {{"target", "sm_90a|sm_89|sm_86|sm_80", "Device", "build inspect",
      "Compile for this GPU, which need not be here, and check on the CPU."},
     set_target,
     AT(target)},
    {{"route", "\"-KNOB=VALUE ...\"", "Device", ALL, "Pin the compiler's choices; \"kiln knobs\" lists them."},
     add_route},
    {{"effort", "0|1|2|3|4|5", "Device", "build", "How many tactics of each GPU kernel to time. The default is 3."},
     set_effort},
    {{"timing-cache", "FILE", "Device", "build", "Where the fastest tactics are kept, instead of in the cache folder."},
     set_text,
     AT(timing_cache)},
    {{"debug-dir", "FOLDER", "Device", ALL, "Save each pass, the text of each kernel, and the plan."},
     set_text,
     AT(debug_dir)},
};

const kiln_option_info *kiln_option_at(int index)
{
    return index >= 0 && index < COUNT_OF(OPTIONS) ? &OPTIONS[index].info : NULL;
}

/* ---- The object ---- */

Status public_call(Status (*work)(void *state, Error *err), void *state, Error *err)
{
    Error unheard;
    return guarded(work, state, err ? err : &unheard);
}

Settings settings_or_defaults(const kiln_options *options)
{
    return options ? *options
                   : (Settings){.route = "",
                                .photo = photo_default_options(),
                                .quantization = {.percentile = 99.99, .smoothing = 0.65},
                                .timing = {1, 2}};
}

static Status create(void *state, Error *err)
{
    (void)err;
    Settings settings = settings_or_defaults(NULL);
    settings.arena = arena_create(NULL);
    *(Settings **)state = arena_copy(settings.arena, &settings, sizeof settings);
    return KILN_OK;
}

kiln_status kiln_options_create(kiln_options **options, kiln_error *err)
{
    *options = NULL;
    return public_call(create, options, err);
}

void kiln_options_destroy(kiln_options *options)
{
    arena_destroy(options ? options->arena : NULL);
}

typedef struct Assignment {
    Settings *settings;
    const char *name, *value;
} Assignment;

static Status assign(void *state, Error *err)
{
    const Assignment *assignment = state;
    for (const Option *option = OPTIONS; option < OPTIONS + COUNT_OF(OPTIONS); option++) {
        if (strcmp(option->info.name, assignment->name) != 0)
            continue;
        Settings changed = *assignment->settings;
        const Status status = option->set(
            &(Setting){&changed, (char *)&changed + option->offset, assignment->value, option->info.value}, err);
        if (!strcmp(option->info.group, "INT8"))
            changed.int8_option = option->info.name;
        if (status == KILN_OK)
            *assignment->settings = changed;
        return add_context(err, status, "--%s %s", assignment->name, assignment->value);
    }
    return fail(err, KILN_BAD_USAGE, "there is no option \"%s\"", assignment->name);
}

kiln_status kiln_options_set(kiln_options *options, const char *name, const char *value, kiln_error *err)
{
    return public_call(assign, &(Assignment){options, name, value}, err);
}

void kiln_options_set_reporter(kiln_options *options, const kiln_reporter *reporter)
{
    options->reporter = reporter ? *reporter : (Reporter){0};
}

const char *kiln_version(void)
{
    return KILN_VERSION;
}

const char *kiln_dtype_name(kiln_dtype type)
{
    return dtype_name(type);
}
