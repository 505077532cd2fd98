#include "plan/knobs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const KnobInfo knobs[KNOB_COUNT] = {
    [KNOB_SIMPLIFY] = {"simplify", {"on", "off"}, "Drop arithmetic and casts that change nothing."},
    [KNOB_CONV_AS_MATMUL] = {"conv-as-matmul",
                             {"on", "off"},
                             "Run convolutions whose windows do not overlap as matrix products.",
                             1 << 1,
                             .has_sites = true},
    [KNOB_ATTENTION] = {"attention",
                        {"fused", "decomposed"},
                        "Run attention as one kernel, which keeps its probabilities in 16 bits or more, or as two "
                        "products and a softmax.",
                        1 << 1},
    [KNOB_NARROW_PRODUCTS] = {"narrow-products",
                              {"on", "off"},
                              "Multiply quantized operands in 8 bits, and scale the sums."},
    [KNOB_SINK_VIEWS] = {"sink-views",
                         {"on", "off"},
                         "Move transpositions and reshapes past maps, so that they cancel or cost nothing.",
                         1 << 1},
    [KNOB_FOLD_TAPS] = {"fold-taps",
                        {"on", "off"},
                        "Read a row of taps as one pixel, where a narrow image has few channels.",
                        1 << 1,
                        .has_sites = true},
    [KNOB_INTERLEAVE_PHASES] = {"interleave-phases",
                                {"on", "off"},
                                "On a GPU, run a transposed convolution, or one of an enlarged image, as a small "
                                "filter for each phase, written straight to its place.",
                                1 << 1,
                                .has_sites = true},
    [KNOB_QUANTIZE_PIECES] = {"quantize-pieces",
                              {"on", "off"},
                              "Quantize before a concatenation, a pooling or an enlargement, instead of after.",
                              1 << 1},
    [KNOB_FOLD_AFFINE] = {"fold-affine",
                          {"on", "off"},
                          "Gather the constant arithmetic after a product into one scale and one bias."},
    [KNOB_FOLD_FACTORS] = {"fold-factors",
                           {"on", "off"},
                           "Take the scales before a quantizer back through ReLUs and residuals."},
    [KNOB_MERGE_PRODUCTS] = {"merge-products",
                             {"on", "off"},
                             "Make one product of those that share an input, such as Q, K and V.",
                             1 << 1,
                             .has_sites = true},
    [KNOB_FUSE] = {"fuse", {"on", "off"}, "Compute maps and reductions inside their neighbours' kernels."},
    [KNOB_REUSE_MEMORY] = {"reuse-memory", {"on", "off"}, "Let tensors that are never alive together share memory."},
    [KNOB_ROUNDING] = {"rounding",
                       {"stored", "every"},
                       "Round 16-bit values only where they are stored or cast, or after every operation."},
    [KNOB_TF32] = {"tf32", {"off", "on"}, "Let tensor cores multiply FP32 operands with 10 bits of mantissa."},
    [KNOB_APPROXIMATE] =
        {"approximate",
         {"on", "off"},
         "Use the GPU's quick tanh, exp2 and reciprocal in products, reductions and activations of 16 bits or fewer."},
    [KNOB_FP8_SUMS] = {"fp8-sums",
                       {"fast", "promoted"},
                       "Leave FP8 sums in the tensor cores' 14 bits, or add them into FP32 every 128 terms."},
    [KNOB_TENSOR_CORES] = {"tensor-cores",
                           {"on", "off", "ampere"},
                           "Use the tensor-core kernels where they apply, only the plain ones, or only Ampere's.",
                           1 << 2},
    [KNOB_TILE] = {"tile",
                   {"auto",     "64x64",     "128x64",       "256x64",        "64x128",        "128x128",  "192x128",
                    "128x256",  "256x128",   "128x32",       "32x64",         "64x32",         "64x32/4",  "64x64/2",
                    "64x128/3", "128x128/4", "128x128-skip", "128x96",        "128x160",       "128x64/5", "256x160",
                    "192x192",  "120x2",     "64x3",         "128x64-shared", "128x128-shared"},
                   "The tile of the tensor-core product, where its kernel has that one, and into how many parts its "
                   "depth is split, whether it skips taps that read only padding, or whether two warpgroups share it."},
    [KNOB_DEPENDENT_LAUNCH] = {"dependent-launch",
                               {"on", "off"},
                               "Let each GPU kernel set itself up while the one before it finishes.",
                               1 << 1},
    [KNOB_SCHEDULE] = {"schedule",
                       {"auto", "persistent", "small", "patches", "resident", "decoding", "strips", "sliding",
                        "squares"},
                       "On Hopper: blocks that stay, small ones that may split the depth, or, where they fit, patches "
                       "or strips of an image, weights that stay in shared memory, or squares of a depthwise result. "
                       "On any GPU: the kernels for up to 16 rows or "
                       "queries, or the depthwise ones that slide down an image.",
                       1 << 1 | 1 << 2},
    [KNOB_NARROW_TO_SLICES] = {"narrow-to-slices",
                               {"on", "off"},
                               "Compute only the slice of a tensor that is read, such as a class token."},
    [KNOB_DEPTHWISE] =
        {"depthwise",
         {"own", "library"},
         "Run depthwise convolutions in kiln's own kernel, or as any other: in oneDNN, or on tensor cores.",
         1 << 1},
    [KNOB_EFFORT] = {"effort",
                     {"3", "0", "1", "2", "4", "5"},
                     "How many tactics of each GPU kernel a build times: from none at 0 to all at 5.",
                     1 << 5,
                     .has_sites = true},
    [KNOB_SPLIT_REDUCTIONS] = {"split-reductions",
                               {"on", "off"},
                               "Reduce a few long rows in pieces, side by side.",
                               1 << 1,
                               .has_sites = true},
    [KNOB_ALTERNATE] =
        {"alternate",
         {"on", "off"},
         "Let large GPU kernels go forward and backward in turn, each starting with what is still in L2."},
    [KNOB_AS_GPU] = {"as-gpu",
                     {"own", "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_100", "sm_120"},
                     "Run the kernels of another generation of GPU on this one, through PTX, to test them."},
    [KNOB_UNROLL_RECURRENCES] = {"unroll-recurrences",
                                 {"on", "off", "always"},
                                 "Give each step of a recurrent layer kernels of its own: where its weights are too "
                                 "large for a GPU kernel that loops, never, or always.",
                                 .has_sites = true},
    [KNOB_PAIR_GATES] = {"pair-gates",
                         {"on", "off"},
                         "On a GPU, make one product of the two layers of a gate, with the gate as its epilogue.",
                         1 << 1,
                         .has_sites = true},
    [KNOB_WIDEN_PIECES] = {"widen-pieces",
                           {"on", "off"},
                           "Read a cache that is passed in and out in FP32 once, and write it in both types."},
    [KNOB_SWAP_HALVES] = {"swap-halves",
                          {"on", "off"},
                          "Read a rotary embedding's halves through a view, so that it joins the norm before it."},
    [KNOB_SIGN_CODES] = {"sign-codes", {"on", "off"}, "Store UINT8 activations as INT8, which the products take."},
    [KNOB_SPLIT_FP32] = {"split-fp32",
                         {"mixed", "off", "always"},
                         "Multiply FP32 on tensor cores as high and low TF32 halves, which keep 20 bits: in a plan "
                         "that has narrower products too, never, or always."},
    [KNOB_KEEP_PACKED] = {"keep-packed",
                          {"on", "off", "everywhere"},
                          "Keep quantized weights packed in a GPU's memory, expand them when loading, or keep them "
                          "packed on the CPU too."},
    [KNOB_DOT_PRODUCTS] = {"dot-products",
                           {"on", "off"},
                           "Run a shallow layer with one output as a reduction.",
                           .has_sites = true},
    [KNOB_GATHER_ROWS] = {"gather-rows",
                          {"on", "off"},
                          "Read rolled, padded or windowed rows through a table, instead of copying them.",
                          .has_sites = true},
    [KNOB_ENLARGE_LAST] = {"enlarge-last",
                           {"on", "off"},
                           "Run a 1x1 layer before the enlargement that it follows.",
                           .has_sites = true},
    [KNOB_JOIN_PRODUCTS] = {"join-products",
                            {"on", "off", "always"},
                            "On Hopper, run two narrow products in a row as one kernel: where they have many rows, "
                            "never, or wherever they fit.",
                            1 << 1,
                            .has_sites = true},
    [KNOB_JOIN_DEPTHWISE] = {"join-depthwise",
                             {"on", "off", "always"},
                             "On a GPU, run a depthwise convolution and the 1x1 layers beside it as one kernel: where "
                             "that should be quicker, never, or wherever they fit.",
                             1 << 1,
                             .has_sites = true},
    [KNOB_CHAIN_PRODUCTS] = {"chain-products",
                             {"on", "off"},
                             "Make one layer of two that have only a bias between them.",
                             .has_sites = true},
    [KNOB_JOIN_QUANTIZERS] = {"join-quantizers",
                              {"on", "off"},
                              "Quantize all the parts of a split layer in its own epilogue."},
    [KNOB_FOLD_NORMS] = {"fold-norms",
                         {"on", "off"},
                         "Fold a LayerNorm in 16 bits into the products around it.",
                         1 << 1,
                         .has_sites = true},
    [KNOB_GATE_WEIGHTS] = {"gate-weights",
                           {"on", "off"},
                           "Put the scales of a squeeze-and-excite block into the next layer's weights.",
                           .has_sites = true},
    [KNOB_NARROW_TO_GATHERS] = {"narrow-to-gathers",
                                {"on", "off"},
                                "Compute layers only for the rows that are then gathered."},
    [KNOB_MERGE_BRANCHES] =
        {"merge-branches", {"on", "off"}, "Make one layer of two whose results are added.", 1 << 1, .has_sites = true},
    [KNOB_SPLIT_SORTS] = {"split-sorts",
                          {"gpu", "always"},
                          "Sort long rows in pieces on a GPU, which needs that, or on the CPU too."},
    [KNOB_REGROUP_GELU] = {"regroup-gelu", {"on", "off"}, "Compute a GELU of 16 bits with the least arithmetic."},
    [KNOB_POOL_SUMS] = {"pool-sums",
                        {"on", "off"},
                        "On Hopper, do the max pooling after a first convolution in that convolution's kernel.",
                        .has_sites = true},
    [KNOB_SAMPLE_IN_PLACE] = {"sample-in-place",
                              {"on", "off"},
                              "Sample images where they lie, and sum a few samples in the same kernel."},
};

const KnobInfo *knob_info(Knob knob)
{
    return &knobs[knob];
}

static bool spells(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && !strncmp(text, word, length);
}

static void list_word(char *list, size_t size, const char *word)
{
    const size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%s", used ? ", " : "", word);
}

Status route_choose(Route *route, Knob knob, const char *value, size_t length, Error *err)
{
    char allowed[256] = "";
    for (int i = 0; knobs[knob].values[i]; i++) {
        if (spells(value, length, knobs[knob].values[i])) {
            route->choice[knob] = (uint8_t)i;
            return KILN_OK;
        }
        list_word(allowed, sizeof allowed, knobs[knob].values[i]);
    }
    return fail(err, KILN_BAD_USAGE, "the knob -%s cannot be \"%.*s\"; it takes one of: %s", knobs[knob].name,
                (int)length, value, allowed);
}

Status knob_find(const char *name, size_t length, Knob *knob, Error *err)
{
    const size_t dashes = length && *name == '-';
    char known[1024] = "";
    for (*knob = 0; *knob < KNOB_COUNT; ++*knob) {
        if (spells(name + dashes, length - dashes, knobs[*knob].name))
            return KILN_OK;
        list_word(known, sizeof known, knobs[*knob].name);
    }
    return fail(err, KILN_BAD_USAGE, "there is no knob \"%.*s\"; the knobs are: %s", (int)(length - dashes),
                name + dashes, known);
}

bool route_pin(Route *route, Pin pin)
{
    if (!pin.site) {
        route->choice[pin.knob] = (uint8_t)pin.value;
        return true;
    }
    for (Pin *place = route->pins; place < route->pins + MOST_PINS; place++) {
        if (!place->site || (place->site == pin.site && place->knob == pin.knob)) {
            *place = pin;
            return true;
        }
    }
    return false;
}

/* From the @ up to the =. */
static Status parse_site(Knob knob, const char *at, const char *equals, uint32_t *site, Error *err)
{
    enum { DIGITS = 8 };
    if (!knobs[knob].has_sites)
        return fail(err, KILN_BAD_USAGE, "the knob -%s is for the whole model, and has no sites", knobs[knob].name);
    *site = (uint32_t)strtoul(at + 1, NULL, 16);
    if (strspn(at + 1, "0123456789abcdef") != DIGITS || at + 1 + DIGITS != equals || !*site)
        return fail(err, KILN_BAD_USAGE, "\"%.*s\" is no site; \"kiln tune --dry-run\" lists a model's",
                    (int)(equals - at), at);
    return KILN_OK;
}

static Status parse_setting(Route *route, const char *setting, size_t length, Error *err)
{
    const char *equals = memchr(setting, '=', length);
    if (!equals)
        return fail(err, KILN_BAD_USAGE, "\"%.*s\" in the route is not of the form -knob=value", (int)length, setting);
    const char *at = memchr(setting, '@', equals - setting);
    Knob knob;
    Route chosen = {0};
    uint32_t site = 0;
    TRY(knob_find(setting, (at ? at : equals) - setting, &knob, err));
    if (at)
        TRY(parse_site(knob, at, equals, &site, err));
    TRY(route_choose(&chosen, knob, equals + 1, setting + length - equals - 1, err));
    if (!route_pin(route, (Pin){site, knob, chosen.choice[knob]}))
        return fail(err, KILN_BAD_USAGE, "a route can pin at most %d sites", MOST_PINS);
    return KILN_OK;
}

Status route_parse(Route *route, const char *text, Error *err)
{
    const char *const spaces = " \t\r\n";
    for (text += strspn(text, spaces); *text; text += strspn(text, spaces)) {
        const size_t length = strcspn(text, spaces);
        TRY(parse_setting(route, text, length, err));
        text += length;
    }
    return KILN_OK;
}

const char *route_text(Arena *arena, const Route *route)
{
    Text text = text_create(arena);
    for (Knob knob = 0; knob < KNOB_COUNT; knob++)
        text_format(&text, "%s-%s=%s", knob ? " " : "", knobs[knob].name, route_value(route, knob));
    return arena_format(arena, "%s%s", text.chars, pins_text(arena, route));
}

static int count_pins(const Route *route)
{
    int count = 0;
    while (count < MOST_PINS && route->pins[count].site)
        count++;
    return count;
}

const char *pins_text(Arena *arena, const Route *route)
{
    Text text = text_create(arena);
    for (const Pin *pin = route->pins; pin < route->pins + count_pins(route); pin++)
        text_format(&text, " -%s@%08x=%s", knobs[pin->knob].name, pin->site, knobs[pin->knob].values[pin->value]);
    return text.chars;
}

bool route_equal(const Route *a, const Route *b)
{
    return !memcmp(a->choice, b->choice, sizeof a->choice) && !memcmp(a->pins, b->pins, sizeof a->pins);
}

int route_choice_at(const Route *route, Knob knob, uint32_t site)
{
    for (int i = 0; i < count_pins(route); i++)
        if (route->pins[i].knob == knob && route->pins[i].site == site)
            return route->pins[i].value;
    return route->choice[knob];
}

bool route_has_pins(const Route *route, Knob knob)
{
    for (int i = 0; i < count_pins(route); i++)
        if (route->pins[i].knob == knob)
            return true;
    return false;
}

const char *route_value(const Route *route, Knob knob)
{
    return knobs[knob].values[route->choice[knob]];
}

bool route_is(const Route *route, Knob knob, const char *value)
{
    return !strcmp(route_value(route, knob), value);
}

Route route_reference(void)
{
    Route route = {0};
    Error unused;
    route_parse(
        &route,
        "-attention=decomposed -narrow-products=off -fold-affine=off -fold-factors=off -merge-products=off -fuse=off "
        "-rounding=every -approximate=off -fp8-sums=promoted -keep-packed=off -sign-codes=off -split-fp32=off "
        "-merge-branches=off",
        &unused);
    return route;
}
