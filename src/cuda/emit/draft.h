/* A draft is one way to run a kernel: generated text that ends in a template, its arguments, and its launch.
 * Extents, strides and numbers are arguments, so that layers and shapes which differ only in those share their text.
 * No name from a model enters it. */
#pragma once

#include "plan/family.h"
#include "plan/sharing.h"

/* How a convolution walks one axis. Its windows start from `lower` up to the image's extent plus `upper`. */
typedef struct Window {
    int64_t taps, stride, dilation, outputs, lower, upper;
} Window;

/* For the copy engine: a stack of matrices (the depth, the rows and two batch axes), of images, or of volumes. */
typedef struct TileSource {
    DType type;
    uint64_t extents[5], pitches[4]; /* the pitches are in bytes. Only volumes have the last of each. */
    uint32_t box_bytes, box_rows, box_layers, box_images; /* the last two are 0 for one */
    bool is_unswizzled;
    Window windows[3]; /* without taps, unless it walks a convolution's windows */
} TileSource;

/* A place among the arguments that gets an address, or a tensor map of what lies there, once buffers are bound. */
typedef struct Reference {
    size_t at;
    int buffer; /* or PACKED_WEIGHTS */
    int64_t byte_offset;
    const TileSource *tiles;
} Reference;

enum { PACKED_WEIGHTS = -1 };

typedef enum Packing { NOT_PACKED, PACKED_BY_ROW, PACKED_BY_TAP, PACKED_BY_FAMILY } Packing;

struct Draft {
    Arena *arena;
    const Hardware *hardware;
    const Route *route;
    const Plan *plan;
    const Kernel *kernel;
    bool has_wide_indices;
    bool is_sketch;    /* its texts are only digests, which is enough to find code that is compiled already */
    uint64_t text_key; /* of a sketch, once it is known: what the compiler knows its text by */

    Text constants, members, functions;
    const char *template;
    Text arguments; /* their bytes */
    VEC(Reference) references;
    int argument_count;
    bool includes_sampling;

    int64_t blocks;
    int threads, shared_bytes;
    bool varies_shared_bytes; /* among the kernels that have its text */
    bool starts_late;         /* on an empty GPU, with no dependent launch */
    Packing packing;          /* of operand 1 */
    int run;                  /* of the epilogue, which decides the order of weights that are packed by row */
    Tensor (*pack)(Arena *arena, const Draft *draft); /* for PACKED_BY_FAMILY, of all the operands from 1 on */
    bool hands_on;                                    /* its epilogue returns the run that it made: see epilogue.h */
};

Problem draft_problem(const Draft *draft);
/* With nothing written yet. */
Draft draft_create(Arena *arena, const Problem *problem, bool has_wide_indices, bool is_sketch);

/* ---- What families call. An argument with a null name gets a number; each returns how to spell it. ---- */

void define(Draft *draft, const char *name, int64_t value);
void define_type(Draft *draft, const char *name, DType type);
const char *type_name(DType type);
/* For a piece of code that is only ever passed to a format. In a sketch, it is a digest. */
Text piece_create(const Draft *draft);
const char *spell(const Draft *draft, const char *format, ...) PRINTF_LIKE(2, 3);
#define EMIT(draft, ...) text_format(&(draft)->functions, __VA_ARGS__)

const char *add_index(Draft *draft, const char *name, int64_t value);
const char *add_extent(Draft *draft, const char *name, int64_t size);
/* args.mirror, for `count` pieces of work. */
void add_mirror(Draft *draft, int64_t count);
const char *add_number(Draft *draft, const char *name, DType type, Scalar value);
const char *add_address(Draft *draft, const char *name, int buffer, DType type, int64_t offset);
void add_tiles(Draft *draft, const char *name, int buffer, int64_t offset, TileSource tiles);

/* Declares `prefix`N for the axes from `first` up to `end`, from the row-major number in the variable `from`, which it
 * uses up. `extents` are their arguments, made at the first call and shared by later ones. */
typedef struct Axes {
    Shape shape;
    const char *prefix;
    const char *extents[MAX_RANK];
} Axes;

void emit_indices(Draft *draft, Axes *axes, int first, int end, const char *from);
/* The sum of those indices times their strides. */
const char *offset_text(Draft *draft, const Axes *axes, int first, int end, const int64_t *strides);

/* The axes of an operand from `first` up to `end`, merged where they can be. */
Operand merged_axes(const Operand *operand, int first, int end);
/* Emits the indices, and returns the offset, of the element of `part` whose row-major number is in `from`. */
const char *emit_offset(Draft *draft, const Operand *part, const char *from);
