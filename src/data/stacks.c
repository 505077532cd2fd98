#include "data/stacks.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_PIECES = 1 << 24 };

const Tensor *array_for_input(const NamedTensors *arrays, const Values *inputs, int index)
{
    const Tensor *named = named_tensor_find(arrays, inputs->items[index]->name);
    if (named || inputs->count > 1 || named_tensor_find(arrays, "arr_1"))
        return named;
    const Tensor *unnamed = named_tensor_find(arrays, "");
    return unnamed ? unnamed : named_tensor_find(arrays, "arr_0");
}

Shape with_batch_axis(const DeclaredShape *declared, Shape shape)
{
    if (declared->has_rank && declared->shape.rank == shape.rank + 1 && declared->shape.dims[0] <= 1) {
        memmove(shape.dims + 1, shape.dims, shape.rank++ * sizeof(int64_t));
        shape.dims[0] = 1;
    }
    return shape;
}

static Shape without_first_axis(Shape shape)
{
    memmove(shape.dims, shape.dims + 1, --shape.rank * sizeof(int64_t));
    shape.dims[shape.rank] = 0;
    return shape;
}

static bool fits(const DeclaredShape *declared, Shape shape)
{
    shape = with_batch_axis(declared, shape);
    return declared_shape_accepts(declared, &shape);
}

/* How many rows of the array make a batch: the model's fixed number, or 1 if each row is a whole batch. Zero if the
 * array is no stack. */
static int64_t step_of(const DeclaredShape *declared, const Shape *shape)
{
    if (!shape->rank || !shape_count(shape) || fits(declared, *shape))
        return 0;
    if (shape->rank == declared->shape.rank + 1)
        return fits(declared, without_first_axis(*shape));
    Shape batch = *shape;
    batch.dims[0] = declared->shape.dims[0];
    return shape->dims[0] > batch.dims[0] && batch.dims[0] > 0 && declared_shape_accepts(declared, &batch)
               ? batch.dims[0]
               : 0;
}

/* The first piece of a file. The first input that is stacked decides. */
static Piece examine_file(const Values *inputs, const NamedTensors *arrays, int file)
{
    for (int i = 0; i < inputs->count; i++) {
        const Tensor *array = array_for_input(arrays, inputs, i);
        const int64_t step = array ? step_of(&inputs->items[i]->declared, &array->shape) : 0;
        if (step && array->shape.dims[0] / step < MOST_PIECES)
            return (Piece){file, 0, (int)ceil_div(array->shape.dims[0], step), array->shape.dims[0], step};
    }
    return (Piece){file, 0, 1};
}

/* ---- Strays ---- */

static bool can_be_input(const Values *inputs, const NamedTensors *arrays)
{
    const Tensor *array = array_for_input(arrays, inputs, 0);
    const DeclaredShape *declared = &inputs->items[0]->declared;
    return array && (fits(declared, array->shape) || step_of(declared, &array->shape));
}

/* An array of the samples' own rank that does not fit is more likely a faulty sample, and so stays, to be refused. */
static bool is_stray(const Values *inputs, const char *path, const NamedTensors *arrays, const Tensor *sample)
{
    if (!has_extension(path, "npy") || !arrays || can_be_input(inputs, arrays))
        return false;
    return !arrays->count || inputs->count > 1 || arrays->items[0].tensor.shape.rank != sample->shape.rank;
}

static void drop_strays(Arena *arena, const Values *inputs, BatchSource *source, const NamedTensors **arrays)
{
    Folder *folder = source->folders.items;
    const Tensor *sample = NULL;
    for (int i = 0; i < folder->paths.count; i++)
        if (!sample && arrays[i] && can_be_input(inputs, arrays[i]))
            sample = array_for_input(arrays[i], inputs, 0);
    if (!sample)
        return;
    int kept = 0;
    for (int i = 0; i < folder->paths.count; i++) {
        if (is_stray(inputs, folder->paths.items[i], arrays[i], sample)) {
            PUSH(arena, source->left_out, folder->paths.items[i]);
            continue;
        }
        folder->paths.items[kept] = folder->paths.items[i];
        folder->stems.items[kept] = folder->stems.items[i];
        arrays[kept++] = arrays[i];
    }
    source->file_count = folder->paths.count = folder->stems.count = kept;
}

/* ---- Splitting ---- */

/* Null if the file cannot be read. */
static const NamedTensors *peek(Arena *arena, const BatchSource *source, int file)
{
    Arena *scratch = arena_create(arena);
    NamedTensors found = {0}, *kept = NULL;
    if (batches_peek(scratch, source, file, &found, &(Error){0}) == KILN_OK) {
        kept = NEW(arena, NamedTensors);
        kept->items = NEW_ARRAY(arena, NamedTensor, found.count);
        for (const NamedTensor *array = found.items; array < found.items + found.count; array++)
            kept->items[kept->count++] = (NamedTensor){arena_string(arena, array->name), array->tensor};
    }
    arena_destroy(scratch);
    return kept;
}

void split_stacks(Arena *arena, const Values *inputs, BatchSource *source)
{
    if (source->saved || !inputs->count)
        return;
    Arena *scratch = arena_create(arena);
    const NamedTensors **arrays = NEW_ARRAY(scratch, const NamedTensors *, source->file_count);
    for (int file = 0; file < source->file_count; file++)
        arrays[file] = peek(scratch, source, file);
    if (source->folders.count == 1 && !*source->folders.items->name)
        drop_strays(arena, inputs, source, arrays);
    VEC(Piece) pieces = {0};
    bool has_stack = false;
    for (int file = 0; file < source->file_count; file++) {
        Piece piece = arrays[file] ? examine_file(inputs, arrays[file], file) : (Piece){file, 0, 1};
        has_stack |= piece.rows > 0;
        for (; piece.index < piece.count; piece.index++)
            PUSH(scratch, pieces, piece);
    }
    if (has_stack) {
        source->pieces = arena_copy(arena, pieces.items, pieces.count * sizeof(Piece));
        source->file_count = pieces.count;
    }
    arena_destroy(scratch);
}

Status cut_piece(Arena *arena, const DeclaredShape *declared, const Piece *piece, Tensor *array, Error *err)
{
    const bool has_open_rows = declared->shape.rank == array->shape.rank && declared->shape.dims[0] < 0;
    const int64_t rows = array->shape.dims[0];
    const int64_t step = has_open_rows && rows == piece->rows ? piece->step : step_of(declared, &array->shape);
    if (step && ceil_div(rows, step) != piece->count)
        return fail(err, KILN_BAD_DATA, "it stacks %" PRId64 " samples, and another input %" PRId64, rows, piece->rows);
    const char *start = array->data;
    if (step) {
        start += tensor_bytes(array) / rows * step * piece->index;
        array->shape.dims[0] = min_i64(step, rows - step * piece->index);
    }
    if (step && array->shape.rank > declared->shape.rank)
        array->shape = without_first_axis(array->shape);
    *array = (Tensor){array->type, array->shape, arena_copy(arena, start, tensor_bytes(array))};
    return KILN_OK;
}
