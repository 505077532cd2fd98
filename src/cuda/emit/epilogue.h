/* The steps that follow a product, a convolution or attention, as functions for its template to call. */
#pragma once

#include "cuda/emit/draft.h"

/* What a contraction's template calls, with `row` counting through all axes but the last:
 *   read_columns(args, column, values)  the TABLES floats that depend on the column alone, such as a scale and a bias
 *   fetch(args, row, column)            loads the epilogue's other tensors for one run, into a Fetched
 *   finish(args, row, column, results, columns, fetched)  does the rest, and stores the run
 * If the draft `hands_on`, finish returns that run as it is stored, and a last argument says whether to store it.
 * Rows and columns are those of kernel_sums. It also defines Sum, TABLES and TABLE_ROOM, which is at least 1. */
void write_epilogue(Draft *draft, int run, int most_tables);
/* The same, and what depends on the row alone is done once for each row of a tile (see row_steps.h):
 *   load_moments(args, row)  starts the loads of a RowMoments
 *   read_rows(args, row, loaded, values)  from that, the ROW_TABLES floats for each Fetched's `rows`
 *   store_moments(args, row, column, moments, is_inside)  takes the sum of what finish has returned in one span
 * A span has MOMENT_SPAN columns, and the whole warp must store its moments together. */
void write_epilogue_with_rows(Draft *draft, int run, int most_tables);

/* Fills in, by step, which table of read_columns it is, or -1. Returns how many tables there are. */
int number_tables(const Kernel *kernel, int most_tables, int *tables);

typedef struct EpilogueNeeds {
    int tables, fetched_bytes; /* the second is for each point */
    int operations, row_tables;
} EpilogueNeeds;

EpilogueNeeds epilogue_needs(const Kernel *kernel, int most_tables);
/* Whether it stores rows whose runs of eight are not aligned, as those of 85 or 50,257 columns are not. */
bool stores_single_elements(const Kernel *kernel);
/* For tiles of that many columns, whose weights are packed. */
int longest_run(const Kernel *kernel, int columns, int most_tables);
