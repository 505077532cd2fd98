#include "cuda/emit/steps.h"

#include <inttypes.h>
#include <math.h>

static bool is_fp32(const Step *step, ScalarOp op)
{
    return step->kind == STEP_SCALAR && step->op == op && step->type == KILN_F32;
}

/* For a step that rounds FP32 and saturates it to INT8: the step that gives the FP32. Otherwise -1. Once a whole zero
 * point has been added, rounding again changes nothing. */
static int rounded_to_codes(const Kernel *kernel, const Step *cast)
{
    const Step *steps = kernel->steps.items, *whole = &steps[cast->in[0]];
    if (cast->type != KILN_I8 || cast->kind != STEP_SCALAR || cast->op != SCALAR_CAST_SATURATE)
        return -1;
    if (is_fp32(whole, SCALAR_ROUND))
        return whole->in[0];
    const Step *zero_point = &steps[whole->in[1]];
    const bool adds_zero_point = is_fp32(whole, SCALAR_ADD) && is_fp32(&steps[whole->in[0]], SCALAR_ROUND) &&
                                 zero_point->kind == STEP_NUMBER &&
                                 zero_point->number.real == floor(zero_point->number.real);
    return adds_zero_point ? cast->in[0] : -1;
}

int quantized_by(const Kernel *kernel, const Step *store)
{
    return rounded_to_codes(kernel, &kernel->steps.items[store->in[0]]);
}

bool ends_by_quantizing(const Kernel *kernel)
{
    const Step *store = kernel_store(kernel);
    const int last = kernel->steps.count - 1;
    return last > 2 && store->in[0] == last - 1 && store[-1].in[0] == last - 2 && is_fp32(store - 2, SCALAR_ROUND) &&
           quantized_by(kernel, store) >= 0;
}

int longest_run_within(const Kernel *kernel, int64_t extent)
{
    int narrowest = 4, widest = 1;
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++) {
        if (step_touches_memory(step) && !step->per_row) {
            narrowest = (int)min_i64(narrowest, dtype_size(step->type));
            widest = (int)max_i64(widest, dtype_size(step->type));
        }
    }
    return 1 << __builtin_ctzll(extent | (widest == 1 ? 16 : narrowest <= 2 ? 8 : 4));
}

/* For a map's store to every other element, as in an interleaved rotary embedding: the store to those between, or null.
 */
static const Step *interleaved_with(const Kernel *kernel, const Step *store)
{
    if (kernel->kind != KERNEL_MAP || store->kind != STEP_STORE || store->access.strides[kernel->space.rank - 1] != 2 ||
        dtype_size(store->type) < 2)
        return NULL;
    Access between = store->access;
    between.offset ^= 1;
    for (const Step *other = kernel->steps.items; other <= kernel_store(kernel); other++)
        if (other->kind == STEP_STORE && other->buffer == store->buffer && access_equal(&other->access, &between))
            return other;
    return NULL;
}

/* A map's store that is not aligned for it is quicker an element to a thread. */
int longest_aligned_run(const Kernel *kernel)
{
    int64_t offsets = from_last(&kernel->space, 0);
    for (const Step *step = kernel->steps.items; step <= kernel_store(kernel); step++) {
        if (step->kind != STEP_STORE || kernel->kind != KERNEL_MAP)
            continue;
        offsets |= step->access.offset & (interleaved_with(kernel, step) ? ~1 : ~0);
        for (int axis = 0; axis < kernel->space.rank - 1; axis++)
            offsets |= step->access.strides[axis];
    }
    return longest_run_within(kernel, offsets);
}

const Kernel *with_runs_along(Arena *arena, const Kernel *kernel, int axis, int run)
{
    const int rank = (int)kernel->space.rank;
    Kernel *result = arena_copy(arena, kernel, sizeof *kernel);
    result->steps.items = arena_copy(arena, kernel->steps.items, kernel->steps.count * sizeof(Step));
    result->space.dims[axis] /= run;
    result->space.dims[result->space.rank++] = run;
    for (Step *step = result->steps.items; step < result->steps.items + result->steps.count; step++) {
        step->access.strides[rank] = step->access.strides[axis];
        step->access.strides[axis] *= run;
    }
    return result;
}

StepWriter part_writer(Draft *draft, int run)
{
    const int count = draft->kernel->steps.count;
    const char **names = NEW_ARRAY(draft->arena, const char *, 4 * (size_t)count);
    StepWriter writer = {draft,
                         {draft->kernel->space, "i"},
                         NEW_ARRAY(draft->arena, Access, count),
                         run,
                         "RUN",
                         .last_step = run,
                         .addresses = names,
                         .offsets = names + count,
                         .strides = names + 2L * count,
                         .numbers = names + 3L * count,
                         .is_packed = NEW_ARRAY(draft->arena, bool, count)};
    for (int i = 0; i < count; i++)
        writer.accesses[i] = draft->kernel->steps.items[i].access;
    writer.axes.shape.dims[writer.axes.shape.rank - 1] /= run;
    return writer;
}

StepWriter step_writer(Draft *draft, int run)
{
    define(draft, "RUN", run);
    return part_writer(draft, run);
}

static const Step *step_at(const StepWriter *writer, int step)
{
    return &writer->draft->kernel->steps.items[step];
}

/* Whether a thread has one value of it, and not a run. */
static bool is_single(const StepWriter *writer, const Step *step)
{
    return step->per_row && !writer->runs_across_rows;
}

static const char *width_of(const StepWriter *writer, const Step *step)
{
    return is_single(writer, step) ? "1" : "RUN";
}

/* ---- Memory ---- */

static bool is_vector(const StepWriter *writer, int step)
{
    const Access *access = &writer->accesses[step];
    const int last = (int)writer->axes.shape.rank - 1;
    const int64_t alignment = min_i64(writer->run, 16 / dtype_size(step_at(writer, step)->type));
    bool is_aligned = access->strides[last] == 1 && access->offset % alignment == 0 && !writer->is_ragged;
    for (int axis = 0; axis < last; axis++)
        is_aligned &= access->strides[axis] % alignment == 0;
    return is_single(writer, step_at(writer, step)) || writer->run == 1 || is_aligned;
}

/* Whether a step touches every other element of an aligned run that is twice as long as its own. */
static bool alternates(const StepWriter *writer, int step)
{
    const Step *at = step_at(writer, step);
    const Access *access = &writer->accesses[step];
    const int last = (int)writer->axes.shape.rank - 1;
    int64_t offsets = access->offset & ~1;
    for (int axis = 0; axis < last; axis++)
        offsets |= access->strides[axis];
    return access->strides[last] == 2 && writer->run > 1 && !writer->is_ragged && !is_single(writer, at) &&
           offsets % min_i64(2L * writer->run, 16 / dtype_size(at->type)) == 0 &&
           writer->draft->plan->buffers.items[at->buffer].count % 2 == 0;
}

static void add_arguments(StepWriter *writer, int step)
{
    Draft *draft = writer->draft;
    const Step *at = step_at(writer, step);
    const Access *access = &writer->accesses[step];
    const int last = (int)writer->axes.shape.rank - 1;
    if (writer->addresses[step])
        return;
    const int64_t stride = access->strides[last];
    const char *outer = offset_text(draft, &writer->axes, 0, last, access->strides);
    const bool is_bounded = at->kind == STEP_GATHER && !step_samples(at);
    writer->addresses[step] = add_address(draft, NULL, at->buffer, at->type, is_bounded ? 0 : access->offset);
    writer->strides[step] = stride == 0 ? "0" : stride == 1 ? "1" : add_index(draft, NULL, stride);
    writer->offsets[step] =
        stride ? spell(draft, "%s + i%d * %" PRId64 " * %s", outer, last, writer->last_step, writer->strides[step])
               : outer;
    if (is_bounded) {
        const char *start = add_number(draft, NULL, KILN_I64, (Scalar){.integer = access->offset});
        writer->offsets[step] = spell(draft, "%s + %s", writer->offsets[step], start);
        writer->numbers[step] = add_index(draft, NULL, at->count);
    }
}

static const char *place_text(StepWriter *writer, int step)
{
    add_arguments(writer, step);
    const char *place = spell(writer->draft, "%s, %s", writer->addresses[step], writer->offsets[step]);
    return is_vector(writer, step) ? place
                                   : spell(writer->draft, "%s, %s, %s", place, writer->strides[step], writer->count);
}

const char *load_text(StepWriter *writer, int step)
{
    const Step *at = step_at(writer, step);
    if (alternates(writer, step)) {
        add_arguments(writer, step);
        return spell(writer->draft, "load_alternate<%s, RUN, %d>(%s, %s)", type_name(at->type),
                     (int)(at->access.offset % 2), writer->addresses[step], writer->offsets[step]);
    }
    return spell(writer->draft, "load_%s<%s, %s>(%s)", is_vector(writer, step) ? "run" : "apart", type_name(at->type),
                 width_of(writer, at), place_text(writer, step));
}

/* Whether a step has one value throughout a run. */
static bool is_uniform(const StepWriter *writer, int step)
{
    bool *varies = NEW_ARRAY(writer->draft->arena, bool, step + 1);
    for (int i = 0; i <= step; i++) {
        const Step *at = step_at(writer, i);
        varies[i] = at->kind == STEP_RESULT || writer->accesses[i].strides[writer->axes.shape.rank - 1];
        for (int j = 0; j < at->in_count; j++)
            varies[i] |= varies[at->in[j]];
    }
    return !varies[step];
}

bool gathers_runs(const StepWriter *writer, int step)
{
    const Step *at = step_at(writer, step);
    if (at->kind != STEP_GATHER || step_samples(at) || is_single(writer, at) || writer->is_ragged || writer->run == 1)
        return false;
    const Access *access = &writer->accesses[step];
    const int last = (int)writer->axes.shape.rank - 1;
    int64_t offsets = at->number.integer | access->offset | at->count;
    for (int axis = 0; axis < last; axis++)
        offsets |= access->strides[axis];
    return access->strides[last] == 1 && offsets % writer->run == 0 && is_uniform(writer, at->in[0]);
}

const char *gather_text(StepWriter *writer, int step)
{
    const Step *at = step_at(writer, step);
    add_arguments(writer, step);
    const bool is_number = step_at(writer, at->in[0])->kind == STEP_NUMBER;
    return spell(writer->draft, "load_run_or_zeros<%s, RUN>(%s, u64(%s) + (%s), %s)", type_name(at->type),
                 writer->addresses[step],
                 is_number ? value_text(writer, at->in[0]) : spell(writer->draft, "v%d[0]", at->in[0]),
                 writer->offsets[step], writer->numbers[step]);
}

/* ---- Arithmetic ---- */

const char *value_text(StepWriter *writer, int step)
{
    const Step *at = step_at(writer, step);
    if (at->kind != STEP_NUMBER)
        return spell(writer->draft, "v%d[%s]", step, is_single(writer, at) ? "0" : "e");
    if (!writer->numbers[step])
        writer->numbers[step] = add_number(writer->draft, NULL, at->type, at->number);
    return writer->numbers[step];
}

const char *scalar_function(Draft *draft, ScalarOp op)
{
    const bool is_keyword = op == SCALAR_NOT || op == SCALAR_AND || op == SCALAR_OR || op == SCALAR_XOR;
    return spell(draft, "scalar::%s%s", scalar_changes_type(op) && op != SCALAR_BIT_CAST ? "cast" : scalar_name(op),
                 is_keyword ? "_" : "");
}

static const char *rounding_type(Draft *draft, const Step *step)
{
    const bool saturates = step->kind == STEP_SCALAR && step->op == SCALAR_CAST_SATURATE &&
                           dtype_is_float(step->type) && dtype_size(step->type) == 1;
    return spell(draft, "%s%s", saturates ? "Saturated" : "", type_name(step->type));
}

static bool is_only_stored(const Kernel *kernel, int step)
{
    for (const Step *reader = kernel->steps.items + step; reader <= kernel_store(kernel); reader++)
        for (int i = 0; i < reader->in_count; i++)
            if (reader->in[i] == step && reader->kind != STEP_STORE)
                return false;
    return true;
}

static const char *expression(StepWriter *writer, int step)
{
    Draft *draft = writer->draft;
    const Step *at = step_at(writer, step);
    Text text = piece_create(draft);
    if (at->kind == STEP_GATHER) {
        add_arguments(writer, step);
        text_format(&text, "load_or_zero<%s>(%s, u64(%s) + (%s + e * %s), %s)", type_name(at->type),
                    writer->addresses[step], value_text(writer, at->in[0]), writer->offsets[step],
                    writer->strides[step], writer->numbers[step]);
        return text.chars;
    }
    if (at->op == SCALAR_CHECK_INDEX) {
        if (!writer->addresses[step])
            writer->addresses[step] = add_address(draft, NULL, at->buffer, at->type, 0);
        text_format(&text, "scalar::check_index(%s", writer->addresses[step]);
        for (int i = 0; i < at->in_count; i++)
            text_format(&text, ", %s", value_text(writer, at->in[i]));
        return spell(draft, "%s)", text.chars);
    }
    const Step *first = step_at(writer, at->in[0]);
    const bool widens_codes =
        at->op == SCALAR_CAST && first->type == KILN_I8 && dtype_is_float(at->type) && dtype_size(at->type) > 1;
    if (widens_codes && first->kind == STEP_LOAD && !first->per_row)
        return spell(draft, "scalar::float_at(v%d, e)", at->in[0]);
    const int unrounded = widens_codes ? rounded_to_codes(draft->kernel, first) : -1;
    if (unrounded >= 0)
        return spell(draft, "scalar::code_of(%s)", value_text(writer, unrounded));
    const char *operand_type = type_name(step_at(writer, at->in[at->in_count - 1])->type);
    if (scalar_changes_type(at->op))
        text_format(&text, "%s<%s, %s>(", scalar_function(draft, at->op), type_name(at->type), operand_type);
    else
        text_format(&text, "%s<%s>(", scalar_function(draft, at->op), operand_type);
    for (int i = 0; i < at->in_count; i++)
        text_format(&text, "%s%s", value_text(writer, at->in[i]), i + 1 < at->in_count ? ", " : ")");
    /* A store rounds anyway. */
    return at->rounds && !is_only_stored(draft->kernel, step)
               ? spell(draft, "rounded<%s>(%s)", rounding_type(draft, at), text.chars)
               : text.chars;
}

/* Spelled this way, a ReLU joins the conversion. NaN becomes zero either way. */
static const char *unrounded_text(StepWriter *writer, int step)
{
    const Step *at = step_at(writer, step), *floor = step_at(writer, at->in[1]);
    const bool rectifies = at->kind == STEP_SCALAR && at->op == SCALAR_MAX && floor->kind == STEP_NUMBER &&
                           floor->number.real == 0 && !writer->draft->kernel->reduced_rank;
    return rectifies ? spell(writer->draft, "fmaxf(%s, 0)", value_text(writer, at->in[0])) : value_text(writer, step);
}

/* The later of two interleaved stores does the work of both. */
static void emit_interleaved_store(StepWriter *writer, int step, int other)
{
    if (step < other)
        return;
    const Step *at = step_at(writer, step);
    const int even = at->access.offset % 2 ? other : step, odd = step + other - even;
    add_arguments(writer, even);
    EMIT(writer->draft, "    store_interleaved<%s>(%s, %s, v%d, v%d);\n", type_name(at->type), writer->addresses[even],
         writer->offsets[even], even, odd);
}

static const char *plane_axis_text(Draft *draft, const Plane *plane, int axis)
{
    const char *extent = add_index(draft, NULL, plane->extents[axis]);
    const char *stride = add_index(draft, NULL, plane->strides[axis]);
    const char *scale = add_number(draft, NULL, KILN_F32, (Scalar){.real = plane_scale(plane, axis)});
    const char *shift = add_number(draft, NULL, KILN_F32, (Scalar){.real = plane_shift(plane, axis)});
    return spell(draft, "{%s, %s, %s, %s}", extent, stride, scale, shift);
}

/* A run of channels at one place is a single load for each corner. */
static void emit_sample(StepWriter *writer, int step)
{
    Draft *draft = writer->draft;
    const Step *at = step_at(writer, step);
    const char *type = type_name(at->type), *width = width_of(writer, at);
    const bool is_run = is_vector(writer, step) && (at->plane.strides[0] | at->plane.strides[1]) % writer->run == 0 &&
                        is_uniform(writer, at->in[0]) && is_uniform(writer, at->in[1]);
    if (!draft->includes_sampling)
        text_format(&draft->constants, "#include \"sampling.cuh\"\n");
    draft->includes_sampling = true;
    add_arguments(writer, step);
    EMIT(draft, "    float v%d[%s];\n    EACH(e, %s) sample_run<%s, %s>(v%d + e, %s, %s + (e < %s ? e : 0) * %s", step,
         width, is_run ? "1" : width, type, is_run ? width : "1", step, writer->addresses[step], writer->offsets[step],
         writer->count, writer->strides[step]);
    for (int axis = 0; axis < 2; axis++)
        EMIT(draft, ", %s", plane_axis_text(draft, &at->plane, axis));
    for (int axis = 0; axis < 2; axis++)
        EMIT(draft, ", %s", value_text(writer, at->in[axis]));
    EMIT(draft, ");\n");
    if (at->rounds)
        EMIT(draft, "    EACH(e, %s) v%d[e] = rounded<%s>(v%d[e]);\n", width, step, type, step);
}

static void declare(StepWriter *writer, int step, DType type, const char *value)
{
    const char *width = width_of(writer, step_at(writer, step));
    EMIT(writer->draft, "    Held<%s> v%d[%s];\n    EACH(e, %s) v%d[e] = %s;\n", type_name(type), step, width, width,
         step, value);
}

/* Declares what a store is given, and returns the type that narrows it. One instruction rounds, saturates and packs. */
static const char *declare_stored(StepWriter *writer, int step)
{
    const Step *at = step_at(writer, step);
    const int quantized = quantized_by(writer->draft->kernel, at);
    if (quantized >= 0) {
        declare(writer, step, KILN_F32, unrounded_text(writer, quantized));
        return "RoundedI8";
    }
    declare(writer, step, at->type, value_text(writer, at->in[0]));
    return rounding_type(writer->draft, step_at(writer, at->in[0]));
}

static void emit_store(StepWriter *writer, int step, const char *type, const char *guard)
{
    const bool has_elements =
        writer->draft->plan->buffers.items[step_at(writer, step)->buffer].count; /* prologue.cuh */
    EMIT(writer->draft, "    %s%s_%s<%s>(%s, v%d);\n", guard, has_elements ? "store" : "keep",
         is_vector(writer, step) ? "run" : "apart", type, place_text(writer, step), step);
}

void emit_step(StepWriter *writer, int step)
{
    Draft *draft = writer->draft;
    const Step *at = step_at(writer, step);
    if (at->kind == STEP_NUMBER)
        return;
    if (step_samples(at)) {
        emit_sample(writer, step);
        return;
    }
    if (at->kind == STEP_LOAD) {
        EMIT(draft, "    const auto v%d = %s;\n", step, load_text(writer, step));
        writer->is_packed[step] = at->type == KILN_I8 && writer->run >= 4 && draft->kernel->kind == KERNEL_MAP;
        return;
    }
    if (gathers_runs(writer, step)) {
        EMIT(draft, "    const auto v%d = %s;\n", step, gather_text(writer, step));
        return;
    }
    if (at->kind == STEP_SCALAR && at->op == SCALAR_MAX && writer->is_packed[at->in[0]] &&
        writer->is_packed[at->in[1]]) {
        EMIT(draft, "    const auto v%d = scalar::packed_max(v%d, v%d);\n", step, at->in[0], at->in[1]);
        writer->is_packed[step] = true;
        return;
    }
    if (at->kind != STEP_STORE) {
        declare(writer, step, at->type, expression(writer, step));
        return;
    }
    const char *type = declare_stored(writer, step);
    const char *guard = at->per_row ? "if (team.has_row && team.lane == 0) " : "if (team.has_row && is_inside) ";
    const Step *between = interleaved_with(draft->kernel, at);
    if (between && alternates(writer, step))
        emit_interleaved_store(writer, step, (int)(between - draft->kernel->steps.items));
    else
        emit_store(writer, step, type, draft->kernel->reduced_rank ? guard : "");
}

void emit_handing_on(StepWriter *writer, int step)
{
    const char *type = declare_stored(writer, step);
    if (writer->draft->plan->buffers.items[step_at(writer, step)->buffer].count)
        emit_store(writer, step, type, "if (stores) ");
    EMIT(writer->draft, "    return narrow_run<%s>(v%d);\n", type, step);
}
