/* The knobs: every choice that a user can pin. A route is one value for each. */
#pragma once

#include "base/containers.h"

typedef enum Knob {
    KNOB_SIMPLIFY,
    KNOB_CONV_AS_MATMUL,
    KNOB_ATTENTION,
    KNOB_NARROW_PRODUCTS,
    KNOB_FOLD_TAPS,
    KNOB_SINK_VIEWS,
    KNOB_QUANTIZE_PIECES,
    KNOB_FOLD_AFFINE,
    KNOB_FOLD_FACTORS,
    KNOB_MERGE_PRODUCTS,
    KNOB_FUSE,
    KNOB_REUSE_MEMORY,
    KNOB_ROUNDING,
    KNOB_TF32,
    KNOB_APPROXIMATE,
    KNOB_FP8_SUMS,
    KNOB_TENSOR_CORES,
    KNOB_TILE,
    KNOB_DEPENDENT_LAUNCH,
    KNOB_SCHEDULE,
    KNOB_NARROW_TO_SLICES,
    KNOB_DEPTHWISE,
    KNOB_EFFORT,
    KNOB_SPLIT_REDUCTIONS,
    KNOB_ALTERNATE,
    KNOB_AS_GPU,
    KNOB_UNROLL_RECURRENCES,
    KNOB_PAIR_GATES,
    KNOB_SWAP_HALVES,
    KNOB_WIDEN_PIECES,
    KNOB_KEEP_PACKED,
    KNOB_DOT_PRODUCTS,
    KNOB_GATHER_ROWS,
    KNOB_ENLARGE_LAST,
    KNOB_JOIN_PRODUCTS,
    KNOB_CHAIN_PRODUCTS,
    KNOB_GATE_WEIGHTS,
    KNOB_INTERLEAVE_PHASES,
    KNOB_SIGN_CODES,
    KNOB_SPLIT_FP32,
    KNOB_NARROW_TO_GATHERS,
    KNOB_MERGE_BRANCHES,
    KNOB_SAMPLE_IN_PLACE,
    KNOB_SPLIT_SORTS,
    KNOB_JOIN_QUANTIZERS,
    KNOB_FOLD_NORMS,
    KNOB_REGROUP_GELU,
    KNOB_POOL_SUMS,
    KNOB_JOIN_DEPTHWISE,
    KNOB_COUNT
} Knob;

enum { MOST_VALUES = 28 };

typedef struct KnobInfo {
    const char *name;
    const char *values[MOST_VALUES]; /* the default first; null after the last */
    const char *help;
    unsigned worth_trying; /* bit i is set if a sweep with no expression should try value i */
    bool has_sites;        /* it may be pinned at one site */
} KnobInfo;

/* A knob's value at one site (sites.h). */
typedef struct Pin {
    uint32_t site; /* zero after the last pin */
    uint16_t knob, value;
} Pin;

enum { MOST_PINS = 32 };

/* A zeroed route is the default one. */
typedef struct Route {
    uint8_t choice[KNOB_COUNT];
    Pin pins[MOST_PINS];
} Route;

const KnobInfo *knob_info(Knob knob);

/* These two read `length` characters. The name may start with a dash. */
Status knob_find(const char *name, size_t length, Knob *knob, Error *err);
Status route_choose(Route *route, Knob knob, const char *value, size_t length, Error *err);
/* Applies "-knob=value -knob@site=value ..." on top of `route`. Fails with KILN_BAD_USAGE, listing what would have been
 * right. */
Status route_parse(Route *route, const char *text, Error *err);
/* Every knob, in the form that route_parse reads. */
const char *route_text(Arena *arena, const Route *route);
/* Its pins alone, each after a space. */
const char *pins_text(Arena *arena, const Route *route);
/* False if the route has no room for it. A site of zero means the whole model. */
bool route_pin(Route *route, Pin pin);
bool route_equal(const Route *a, const Route *b);

const char *route_value(const Route *route, Knob knob);
bool route_is(const Route *route, Knob knob, const char *value);
/* The number of the knob's value at a site. */
int route_choice_at(const Route *route, Knob knob, uint32_t site);
bool route_has_pins(const Route *route, Knob knob);

/* No rewriting, no fusion and no liberties: how the original model is run when it is the judge. */
Route route_reference(void);
