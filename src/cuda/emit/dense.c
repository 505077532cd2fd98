#include "cuda/emit/dense.h"

#include "cuda/emit/costs.h"

static int64_t row_count(const Kernel *kernel)
{
    return shape_count(&kernel->space) / from_last(&kernel->space, 0);
}

void add_dense_operands(Draft *draft, int threads, int64_t length)
{
    const Kernel *kernel = draft->kernel;
    const Operand *first = &kernel->operands[0], *last = &kernel->operands[kernel->operand_count - 1];
    define(draft, "THREADS", draft->threads = threads);
    define_type(draft, "T", last->type);
    add_address(draft, "first", first->buffer, first->type, 0);
    add_address(draft, "second", last->buffer, last->type, 0);
    add_address(draft, "result", kernel->result.buffer, kernel->result.type, 0);
    add_index(draft, "length", length);
}

void add_dense_rows(Draft *draft, int threads)
{
    draft->blocks = row_count(draft->kernel);
    add_dense_operands(draft, threads, from_last(&draft->kernel->space, 0));
}

double rows_microseconds(const Problem *problem, int threads, double clocks)
{
    enum { RESIDENT_THREADS = 1024 }; /* of a multiprocessor, on every GPU */
    const int64_t together = (int64_t)problem->hardware->multiprocessors * (RESIDENT_THREADS / threads);
    const double waves = (double)ceil_div(row_count(problem->kernel), together);
    return LAUNCH_MICROSECONDS +
           overlapped(clocks_in_microseconds(problem, waves * clocks), memory_microseconds(problem));
}
